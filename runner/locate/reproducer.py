"""Writing `repro/`, which is meant to leave the machine: no path, address or secret goes into it."""

from __future__ import annotations

import dataclasses
import io
import json
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

import torch
import torch.fx
from torch import nn

from runner.checks.changes import RATES
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import InvalidInput
from runner.executables.manifest import DeviceFacts
from runner.host.imports import is_installed, resolve, source_file
from runner.locate.examiner import Examiner
from runner.locate.operators import Case
from runner.locate.parts import Part
from runner.protocol.job import Job, Symptom
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Located, flattened, without_non_finite
from runner.reference import Reference
from runner.step import Step, Tensors, snapshot
from runner.storage.checkpoint import flat_tensors
from runner.storage.files import atomically, scratch_folder
from runner.storage.secrets import SECRETS, is_secret
from runner.storage.weights import save_tensors

log = logging.getLogger(__name__)

FORMAT = 1
STEPS = 2  # of training, whose results are stored
SITE_SPECIFIC = re.compile("address|namespace|host|url|uri|proxy")
ABSOLUTE_FOLDERS = re.compile(r"(?<![\w.])(/[^/:\n]+)+/")


def write(folder: Path, part: Part, located: Located, examiner: Examiner, device: DeviceFacts, job: Job) -> None:
    SECRETS.learn_from_process()  # under `runner.check`, nothing else has
    step = part.step
    overrides, left_out = _overrides(step, device, job)
    case = {"format": FORMAT, **dataclasses.asdict(located), "versions": device.versions}
    case.update(message=ABSOLUTE_FOLDERS.sub("", located.message), overrides=overrides, left_out=left_out)
    case["symptom"] = examiner.symptom.kind
    case["varied_axes"] = {key: axes for key, axes in step.varied_axes.items() if axes}
    del case["tried"]
    with atomically(folder) as partial:
        partial.mkdir()
        (partial / "case.json").write_text(json.dumps(without_non_finite(case), indent=2) + "\n", encoding="utf-8")
        for source, name in {"harness.py": "alone.py", "script.py": "repro.py"}.items():
            shutil.copyfile(Path(__file__).with_name(source), partial / name)
        _save_module(partial, part.harness, _factory(step))
        reference = Reference(step)
        values = {"inputs": snapshot(step.sample), "expected": _trajectory(reference.executable(), step)}
        if examiner.symptom.kind == "check":
            with examiner.question.compiled(examiner.device, step, deterministic=reference.is_random) as executable:
                values["actual"] = _trajectory(executable, step)
        for name, tensors in values.items():
            save_tensors(partial / f"{name}.safetensors", tensors)


def write_standalone(
    folder: Path, case: Case, located: Located, examiner: Examiner, device: DeviceFacts, job: Job
) -> None:
    """The script is run once, and a warning says so if it does not fail."""
    options = {key: x for key, x in flattened(job.settings.options) if not _is_site_specific(f"device.{key}", x)}
    with scratch_folder(job.folder) as temporary:
        case.write(temporary, examiner.device, options, examiner.symptom)
        if not any(temporary.iterdir()):
            return
        versions = ", ".join(f"{name} {version}" for name, version in device.versions.items() if name != "runner")
        summary = f"{ABSOLUTE_FOLDERS.sub('', located.message)}\n\nVersions: {versions}\n"
        (temporary / "README.txt").write_text(SECRETS.scrub(summary), encoding="utf-8")
        with atomically(folder) as partial:
            shutil.copytree(temporary, partial, copy_function=shutil.copyfile)
            partial.chmod(folder.parent.stat().st_mode)
    if (script := folder / "run.py").exists() and not _fails(script, examiner.symptom):
        log.warning("repro/standalone/run.py does not show the fault. It may need something that only the job sets up.")


def _fails(script: Path, symptom: Symptom) -> bool:
    paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path if not is_installed(f"{each}/"))
    command = [sys.executable, "-B", str(script)]
    env = {**os.environ, "PYTHONPATH": paths}
    try:
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=symptom.seconds)
    except subprocess.TimeoutExpired:
        return True
    return "FAILS" in done.stdout if symptom.kind == "check" else done.returncode != 0


def _overrides(step: Step, device: DeviceFacts, job: Job) -> tuple[list[str], list[str]]:
    """Returns the overrides that repeat the job, and the keys that were left out."""
    settings = {key: value for key, value in flattened(device.keys, "device.") if value is not None}
    settings.update({f"device.env.{name}": value for name, value in job.env.items()})
    left_out = [key for key, value in settings.items() if _is_site_specific(key, value)]
    if len(job.import_paths) > 1:  # one is the working directory
        left_out.append("--config-dir")
    settings.update({"mode.exporter": device.exporter, "mode.tolerance": job.mode.tolerance, "mode.steps": 1})
    settings.update(seed=step.seed, timeout=job.symptom and job.symptom.seconds)
    groups = [f"device={device.name}", f"mode={'train' if step.training else 'infer'}"]
    if optimizer := step.optimizer:
        groups.append(f"optimizer={optimizer.name}")
        own = {"sgd": ("momentum",), "adamw": ("beta1", "beta2", "eps"), "custom": ()}[optimizer.name]
        for key in (*own, "weight_decay", "max_grad_norm"):
            settings[f"optimizer.{key}"] = getattr(optimizer, key)
        if job.settings.compile_update and not step.is_reading:
            settings.update({"device.compile_update": True, "optimizer.lr": optimizer.lr})
        if factory := _factory(step):
            arguments = dict(flattened(optimizer.args or {}, "optimizer.args."))
            left_out += [key for key, value in arguments.items() if _is_site_specific(key, value)]
            path = f"{factory.__module__}.{factory.__name__}"
            settings.update({"optimizer.factory": "repro.optimizer", "optimizer.args._factory": path, **arguments})
    kept = {key: x for key, x in settings.items() if key not in left_out and (x is not None or ".env." in key)}
    return [*groups, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in kept.items())], left_out


def _factory(step: Step) -> Any:
    """That of a custom optimizer, or None."""
    factory = step.optimizer.factory if step.optimizer else None
    if factory is None or isinstance(factory, str):
        return factory and resolve(factory)
    module = getattr(factory, "__module__", "__main__")
    if module == "__main__" or getattr(sys.modules[module], getattr(factory, "__name__", ""), None) is not factory:
        raise InvalidInput("the optimizer's function cannot be imported by its name")
    return factory


def _is_site_specific(key: str, value: Any) -> bool:
    text = json.dumps(value)
    return bool(is_secret(key) or SITE_SPECIFIC.search(key.lower()) or "/" in text or SECRETS.scrub(text) != text)


def _trajectory(executable: Executable, step: Step) -> Tensors:
    """The outputs of each step on the sample, and the state after it."""
    schedule = Schedule(RATES[step.optimizer.name] if step.optimizer else 0.0)
    tensors: Tensors = {}
    for number in range(1, 1 + (STEPS if step.training else 1)):
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1, schedule=schedule, randomness=False)
        found = {f"outputs/{key}": x for key, x in outcome.outputs.items()}
        found.update(flat_tensors(executable.read_state()) if step.training else {})
        tensors.update({f"step{number}/{name}": tensor for name, tensor in snapshot(found).items()})
    return tensors


class _Pickler(pickle._Pickler):
    """A module may keep a token as an attribute. Only the pickler that is written in Python shows strings to us."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        super().save(SECRETS.scrub_code(obj) if type(obj) is str else obj, save_persistent_id)  # type: ignore[misc]


def _pickled(harness: dict[str, Any]) -> bytes:
    without_secrets = types.SimpleNamespace(__name__=pickle.__name__, Pickler=_Pickler)
    torch.save(harness, stream := io.BytesIO(), pickle_module=without_secrets)
    return stream.getvalue()


def _save_module(folder: Path, harness: dict[str, Any], factory: Any) -> None:
    module = harness["module"]
    for name, file in _users_files(module, factory).items():  # first, to learn the secrets that are written there
        target = folder.joinpath("source", *name.split("."))
        target = target / file.name if file.name == "__init__.py" else target.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        source = file.read_bytes().decode(errors="surrogateescape")  # which keeps any other encoding as it is
        target.write_bytes(SECRETS.scrub_code(source).encode(errors="surrogateescape"))
    try:
        pickled = _pickled(harness)
    except (pickle.PicklingError, AttributeError, TypeError):  # a lambda or a local class, whose code this writes out
        pickled = _pickled({**harness, "module": torch.fx.symbolic_trace(module)})
    (folder / "module.pt").write_bytes(pickled)


def _users_files(module: nn.Module, *more: Any) -> dict[str, Path]:
    """The files that define the module's classes and functions, and their imports, except installed libraries."""
    pending: list[Any] = [member for each in module.modules() for member in (type(each), *vars(each).values())]
    pending += more
    files: dict[str, Path] = {}
    while pending:
        member = pending.pop()
        if not isinstance(member, (type, types.FunctionType, types.ModuleType)):
            continue
        name = member.__name__ if isinstance(member, types.ModuleType) else member.__module__
        file = source_file(name)
        if file and name not in files and not is_installed(file) and name.partition(".")[0] != "runner":
            files[name] = Path(file)
            pending += vars(sys.modules[name]).values()
    return files
