"""Many sweeps over time: since when each job fails, what changed there, and which jobs are flaky."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from runner.reports import wording
from runner.reports.sweep.diff import Change, change_lines, changed_surroundings, compare
from runner.reports.sweep.overview import Overview, Row, distinguishing_keys, job_name, natural
from runner.storage.results import Entry

State = Literal["failing", "regressed", "flaky", "fixed", "passing", "no verdict"]
STATES: tuple[State, ...] = get_args(State)
SAY_NOTHING = ("skipped", "interrupted", "unavailable")  # about the device, as a stand-in does
SWEEP_FILES = ("multirun.yaml", "report.csv")
FLIPS_OF_A_FLAKY_JOB = 3


@dataclass(frozen=True)
class Sweep:
    name: str
    overview: Overview


@dataclass(frozen=True)
class Run:
    sweep: Sweep
    row: Row

    @property
    def passed(self) -> bool:
        return self.row.result.verdict == "passed"

    @property
    def page(self) -> Path:
        return self.sweep.overview.folder / self.row.folder / self.row.files[0]

    @property
    def error(self) -> float | None:
        parity = self.row.result.checks.get("parity")
        return None if self.row.result.device.stand_in or not parity else parity.largest_error or parity.value


@dataclass(frozen=True)
class JobHistory:
    title: str
    runs: list[Run | None]  # one for each sweep

    @functools.cached_property
    def verdicts(self) -> list[Run]:
        """The runs that say something about the device."""
        ran = (run for run in self.runs if run and run.row.result.verdict not in SAY_NOTHING)
        return [run for run in ran if not run.row.result.device.stand_in]

    @functools.cached_property
    def flips(self) -> list[tuple[Run, Run]]:
        return [(before, after) for before, after in itertools.pairwise(self.verdicts) if before.passed != after.passed]

    @functools.cached_property
    def regressions(self) -> list[Change]:
        """Those that `diff` finds in this job between the last two sweeps."""
        if len(self.runs) < 2 or not (before := self.runs[-2]):
            return []
        last = self.runs[-1]
        changes = compare([before.row.entry], [last.row.entry] if last else []).changes
        return [change for change in changes if change.regression]

    @functools.cached_property
    def state(self) -> State:
        # Without tags, one change of the verdict may come from a compiler whose version is not recorded.
        unexplained = [after for before, after in self.flips if not _changes(before, after)]
        has_tags = any(run.row.result.tags for run in unexplained)
        if len(self.flips) >= FLIPS_OF_A_FLAKY_JOB or len(unexplained) > 1 or has_tags:
            return "flaky"
        if self.verdicts and not self.verdicts[-1].passed:
            return "failing"
        if self.regressions:
            return "regressed"
        if not self.verdicts or self.verdicts[-1] is not self.runs[-1]:
            return "no verdict"
        return "fixed" if self.flips else "passing"

    @property
    def story(self) -> str:
        if self.state == "regressed":
            found = "; ".join(f"{change.kind.lower()}: {change.detail}" for change in self.regressions)
            return f"regressed in the last sweep ({found})."
        if self.state == "no verdict" and self.verdicts:
            return f"last passed in {self.verdicts[-1].sweep.name}, and has had no verdict since."
        return self._failures()

    def _failures(self) -> str:
        """When it first failed, and what had changed then."""
        if not (first := next((run for run in self.verdicts if not run.passed), None)):
            return ""
        if not self.flips:
            return f"has failed since its first sweep, {first.sweep.name}."
        if self.state == "flaky":
            times = wording.counted(len(self.flips), "time")
            return f"first failed in {first.sweep.name}, and is flaky: its verdict changed {times}."
        parts = [] if self.verdicts[0].passed else [f"failed in its first sweep, {first.sweep.name}."]
        for before, after in self.flips:
            changes = "; ".join(_changes(before, after)) or "no tag or version"
            failed = "first failed" if after is first else "failed again"
            parts.append(f"{'passed' if after.passed else failed} in {after.sweep.name}. Changed there: {changes}.")
        return " It ".join(parts)

    @property
    def errors(self) -> list[float | None]:
        return [run.error if run else None for run in self.runs]

    @property
    def times(self) -> list[float | None]:
        return [run.row.timing("step_ms_p50") if run else None for run in self.runs]


class History:
    def __init__(self, entries: Mapping[Path, Sequence[Entry]]) -> None:
        """By the folders that the user named. Sweeps of release 0.1.0 have no times, and come first in that order."""
        by_sweep: dict[Path, dict[Path, Entry]] = {}
        for root, found in entries.items():
            for entry in found:
                by_sweep.setdefault(_sweep_folder(entry, root), {})[entry.folder] = entry
        sweeps = {folder: list(found.values()) for folder, found in by_sweep.items()}
        keys, names = distinguishing_keys(*sweeps.values()), _short_names(list(sweeps))
        unordered = [Sweep(names[folder], Overview(folder, found, keys=keys)) for folder, found in sweeps.items()]
        self.sweeps = sorted(unordered, key=lambda sweep: sweep.overview.started_at or "")
        cells = dict.fromkeys(cell for sweep in self.sweeps for cell in sweep.overview.cells)
        jobs = []
        for cell in sorted(cells, key=lambda cell: [natural(heading) for heading in cell]):
            runs = [Run(sweep, row) if (row := sweep.overview.cells.get(cell)) else None for sweep in self.sweeps]
            first = next(filter(None, runs)).row
            jobs.append(JobHistory(job_name(first.result, first.variant), runs))
        self.jobs = sorted(jobs, key=lambda job: STATES.index(job.state))

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(job.state for job in self.jobs)
        return {state: found[state] for state in STATES}

    @property
    def headline(self) -> str:
        parts = ", ".join(f"{count} {state}" for state, count in self.counts.items() if count)
        return f"{wording.counted(len(self.jobs), 'job')} in {wording.counted(len(self.sweeps), 'sweep')}: {parts}"

    def changed_in(self, number: int) -> dict[str, str]:
        """The versions of a sweep that differ from those of the sweep before it."""
        now = self.sweeps[number].overview.versions
        was = self.sweeps[number - 1].overview.versions if number else {}
        return {name: version for name, version in now.items() if was.get(name) != version}


def _changes(before: Run, after: Run) -> list[str]:
    return change_lines(changed_surroundings(before.row.result, after.row.result))


def _sweep_folder(entry: Entry, root: Path) -> Path:
    above = (folder for folder in entry.folder.parents if folder.is_relative_to(root))
    return next((folder for folder in above if any((folder / name).exists() for name in SWEEP_FILES)), root)


def _short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """The fewest last parts of the paths that tell them apart."""
    for length in itertools.count(1):
        names = {folder: str(Path(*folder.parts[-length:])) for folder in folders}
        if len(set(names.values())) == len(names):
            break
    return names
