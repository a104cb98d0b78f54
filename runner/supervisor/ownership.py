"""Which files in an output folder a job has written. Any others are the user's, and are never touched."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.config.plan import Plan
from runner.errors import CannotWrite, InvalidInput
from runner.protocol.result import TENSORS
from runner.storage.files import walk, write_text
from runner.storage.results import RESULT
from runner.supervisor import inputs

LEDGER, FORMAT = ".written.json", 1
REPORTS = (RESULT, TENSORS, inputs.FILE, "predictions.csv", "generated.csv", "loss_curves.png", "report.html")
LOGS = ("worker.log", "supervisor.log")
BEST, CHECKPOINT = "best.safetensors", "checkpoint/state.safetensors"
TRAINED = ("weights.safetensors", BEST, CHECKPOINT, "transformers")
EXECUTABLE = "model.exec"
SHARED = "compile"  # each program makes a new folder in it, so the user's files there are in no danger
PREVIOUS = "previous"  # where an earlier job's weights go, since they may have taken days


def outputs_of(config: Mapping[str, Any]) -> list[str]:
    """The files and folders that a job may write."""
    mode = config.get("mode", {})
    outputs = [*REPORTS, *LOGS, SHARED]
    if mode.get("name") == "train":
        outputs += TRAINED
    if mode.get("name") == "compile" or mode.get("save_executable") or mode.get("reload"):
        outputs.append(EXECUTABLE)
    if config.get("profile"):
        outputs.append("profile")
    if config.get("locate"):
        outputs.append("repro")
    return outputs


def needed_by(plan: Plan, folder: Path) -> list[Path]:
    """The job's inputs that lie in its own folder."""
    job, folder = plan.job, folder.resolve()
    named = (Path(path).resolve() for path in inputs.named_by(plan.resolved, plan.path_keys))
    needed = [path for path in named if folder in path.parents]
    if _resolved(job.mode.resume) in (folder, (folder / CHECKPOINT).parent, folder / CHECKPOINT):
        needed += [folder / CHECKPOINT, folder / BEST]
    if _resolved(job.weights.checkpoint) == folder:
        needed.append(folder / CHECKPOINT)
    return needed


def require_room(folder: Path, outputs: Iterable[str], needed: Collection[Path] = ()) -> None:
    """Refuse a job that would overwrite a file of the user's. It may go on with a checkpoint among `needed`."""
    ours = written(folder)
    previous = [f"{PREVIOUS}/{name}" for name in _weights_among(ours)]
    for name in _files(folder, previous):
        if _is_needed(folder / name, needed):
            raise InvalidInput(f"newer weights would replace {folder / name}, which this job reads. Copy it elsewhere")
    for name in sorted(_files(folder, [*(set(outputs) - {SHARED}), *previous]) - ours):
        is_continued = name in (CHECKPOINT, BEST) and _is_needed(folder / name, needed)
        if (folder / name).is_file() and not is_continued:
            raise InvalidInput(
                f"{folder / name} was not written by a job, and this one could overwrite it. "
                "Move it, or choose another hydra.run.dir"
            )


def clear(folder: Path, needed: Collection[Path]) -> None:
    """Remove what earlier jobs wrote, which a reader would take for this job's. Their weights are only moved."""
    ours = written(folder)
    stale = {name for name in ours if not name.startswith(f"{PREVIOUS}/") and not _is_needed(folder / name, needed)}
    weights = _weights_among(stale)
    moved = {name: f"{PREVIOUS}/{name}" for name in stale & _files(folder, weights)}
    _save(folder, ours | set(moved.values()))
    replaced = ours & _files(folder, (f"{PREVIOUS}/{name}" for name in weights))
    for name in (stale - moved.keys()) | replaced:
        if not (folder / name).is_dir():
            (folder / name).unlink()
    for name, target in moved.items():
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, folder / target)
    for parent in sorted({each for name in stale for each in (Path(name), *Path(name).parents[:-1])}, reverse=True):
        with suppress(OSError):  # it is not empty
            (folder / parent).rmdir()


@contextmanager
def writing(folder: Path, outputs: Collection[str]) -> Iterator[None]:
    """What appears among `outputs` during the block is the job's, even if the job is killed."""
    ours = written(folder)
    _save(folder, ours, unfinished=outputs, others=_files(folder, outputs) - ours)
    try:
        yield
    finally:
        with suppress(CannotWrite, OSError):
            _save(folder, written(folder))


def written(folder: Path) -> set[str]:
    """By their paths within the folder."""
    try:
        ledger = json.loads((folder / LEDGER).read_text(encoding="utf-8"))
        return _files(folder, ledger["unfinished"]) - set(ledger["others"]) | _existing(folder, ledger["files"])
    except (OSError, ValueError, KeyError):
        return _files(folder, _outputs_without_a_ledger(folder))


def _outputs_without_a_ledger(folder: Path) -> list[str]:
    """Release 0.1 kept none. The config in its result says what it wrote, and a log shows a job that was killed."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        result = json.loads((folder / RESULT).read_text(encoding="utf-8"))
        if result["verdict"]:
            return outputs_of(result["config"])
    return outputs_of({"mode": {"name": "train"}}) if all((folder / name).exists() for name in LOGS) else []


def _save(folder: Path, files: Iterable[str], unfinished: Iterable[str] = (), others: Iterable[str] = ()) -> None:
    ledger = {"format": FORMAT, "files": sorted(files), "unfinished": list(unfinished), "others": sorted(others)}
    write_text(folder / LEDGER, json.dumps(ledger, indent=2) + "\n")


def _files(folder: Path, places: Iterable[str]) -> set[str]:
    """Those at or below each place. An empty folder counts as a file."""
    found = set()
    for place in _inside(places):
        if not (folder / place).is_dir():
            found |= _existing(folder, [place])
        for parent, subfolders, names in walk(folder / place, follow_links=False):
            paths = [parent / name for name in names] if names or subfolders else [parent]
            found |= {path.relative_to(folder).as_posix() for path in paths}
    return found


def _existing(folder: Path, names: Iterable[str]) -> set[str]:
    return {name for name in _inside(names) if os.path.lexists(folder / name)}


def _inside(names: Iterable[str]) -> list[str]:
    """A folder may come from elsewhere, so its ledger is not trusted to stay within it."""
    return [
        name for name in names if Path(name).parts and not Path(name).is_absolute() and ".." not in Path(name).parts
    ]


def _weights_among(names: Collection[str]) -> list[str]:
    return [place for place in (*TRAINED, EXECUTABLE) if any(Path(name).is_relative_to(place) for name in names)]


def _resolved(path: str | None) -> Path | None:
    return Path(os.path.expanduser(path)).resolve() if path else None  # noqa: PTH111  (pathlib raises on odd text)


def _is_needed(file: Path, needed: Collection[Path]) -> bool:
    return any(file.resolve().is_relative_to(path.resolve()) for path in needed)
