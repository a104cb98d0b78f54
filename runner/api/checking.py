"""`runner.check`: the command line's checks, in the caller's process."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from runner.api.arguments import Plain, Sample, as_batch, as_optimizer
from runner.api.devices import find_device
from runner.api.torch_settings import TorchSettings
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, describe
from runner.host.seeding import seeded
from runner.model import InputSpec, Model
from runner.modes.run import required_evidence, run_mode
from runner.protocol.events import Reporter
from runner.protocol.job import Job, Mode, Plugin, WeightsSource
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import Check, Evidence, Located, Placement, Result
from runner.step import Step, Tensors, snapshot
from runner.storage.results import read_tensors
from runner.tasks.base import Classes, Task
from runner.workload.from_model import FromModel

log = logging.getLogger(__name__)

MODE_KEYS = ("steps", "tolerance", "layers", "compare_steps", "require")
NUMBERS = ("norm", "error", "limit", "scale_error", "scale_limit", "element_error", "element_limit")


@dataclass(frozen=True, repr=False)
class Checked:
    """True if the device passed."""

    passed: bool
    evidence: Evidence | None
    message: str | None  # why it failed
    checks: dict[str, Check]
    tensors: list[dict[str, Any]]  # the rows of tensors.csv
    located: Located | None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Short, since pytest cuts it at 240 characters."""
        if self.passed:
            return f"<passed: {self.evidence}>"
        wrong: dict[str, float] = {}
        for row in (row for row in self.tensors if (row["check"], row["result"]) == ("layers", "failed")):
            layer = f"{row['module'] or 'the model'} {row['phase']}"
            wrong[layer] = max(wrong.get(layer, 0.0), float("inf") if row["error"] is None else row["error"])
        return f"<failed: {', '.join(f'{layer} is off by {x:.3g}' for layer, x in wrong.items()) or self.message}>"

    def __str__(self) -> str:
        lines = [repr(self)]
        for name, check in self.checks.items():
            if not check.passed:
                outcome = "not run" if check.passed is None else "failed"
                lines += [f"{name} {outcome}: {check.reason}", *(f"  {note}" for note in check.notes)]
        return "\n".join([*lines, *([f"Located: {self.located.message}"] if self.located else [])])


def check(
    module: nn.Module,
    sample: Sample,
    *,
    device: str | type[Device],
    optimizer: Optimizer | Mapping[str, Any] | None = None,
    **keys: Any,
) -> Checked:
    """Run the checks of `mode=infer` on a copy of `module` or, with an optimizer, those of `mode=train`.

    `keys` are those of `runner.compile`, `seed`, `locate`, `folder` to keep the job's files in, and MODE_KEYS.
    A module that returns no loss is trained towards fixed targets. A failure is also logged in full.
    """
    spec, seed, locate, kept = (
        as_optimizer(optimizer),
        keys.pop("seed", 0),
        keys.pop("locate", False),
        keys.pop("folder", None),
    )
    mode = _mode("train" if spec else "infer", {key: keys.pop(key) for key in MODE_KEYS if key in keys})
    with ExitStack() as stack:
        stack.enter_context(TorchSettings().applied())
        stack.enter_context(seeded(seed))
        folder = (
            _empty(Path(kept)) if kept else Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-")))
        )
        plugin, found = find_device(device, keys)
        job = Job(
            device=plugin,
            settings=found.settings,
            stand_in=None,
            allow_fallback=True,
            model=Plugin(type(module).__name__, f"{type(module).__module__}.{type(module).__qualname__}"),
            weights=WeightsSource(),
            fp8=None,
            data=Plugin("synthetic", "runner.datasets.synthetic.Synthetic"),
            data_workers=0,
            mode=dataclasses.replace(mode, exporter=found.settings.exporter),
            optimizer=spec or Optimizer("sgd", 0.0),
            batch_size=1,
            seed=seed,
            folder=str(folder),
            import_paths=[],
            main_versions={},
            locate=locate,
        )
        checked = _run(job, found, _Given(module, sample))
    if not checked:
        log.error("%s", checked)
    return checked


def _mode(name: Any, keys: dict[str, Any]) -> Mode:
    for key in ("steps", "compare_steps"):
        if keys.get(key) is not None and not (isinstance(keys[key], int) and keys[key] > 0):
            raise InvalidInput(f"{key} must be a positive integer")
    if keys.get("require") not in (None, "matched"):
        raise InvalidInput('require must be "matched"')
    return Mode(name, checkpoint_every=0, **keys)


def _empty(folder: Path) -> Path:
    (folder := folder.expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InvalidInput(f"the folder {folder} is not empty")
    return folder


def _run(job: Job, device: Device, model: _Given) -> Checked:
    """A fault of the caller's input, or a missing device, is raised. Any other error is the device's failure."""
    result = Result(Placement(job.device.name), "", job.mode.name)
    report = Reporter(lambda event: event.apply(result))
    work = _FromModule(job, report, device, model).build()
    try:
        run_mode(job, work, job.device, device, report)
        if job.mode.require:
            report.check("require", required_evidence(job.mode.require, report))
        message = report.failure()
    except (InvalidInput, DeviceUnavailable):
        raise
    except Exception as error:
        log.info("The job stopped", exc_info=True)
        message = describe(error)
    rows = [
        row | {name: float(row[name]) if row[name] else None for name in NUMBERS}
        for row in read_tensors(Path(job.folder))
    ]
    return Checked(message is None, result.evidence, message, result.checks, rows, result.located)


class _Given(Model):
    initial_source = "the caller"

    def __init__(self, module: nn.Module, sample: Sample) -> None:
        if not isinstance(module, nn.Module):
            raise InvalidInput(f"expected an nn.Module, not a {type(module).__name__}")
        self._module, self.by_position = module, not isinstance(sample, Mapping)
        self.inputs = InputSpec(batch=snapshot(as_batch(sample)))

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        return Step(self._module, {}).copy().module.cpu()


class _PlainTask(Task):
    root = "network"

    def __init__(self, model: _Given) -> None:
        super().__init__(model.inputs)
        self._by_position = model.by_position

    def wrap(self, network: nn.Module) -> nn.Module:
        return Plain(network, self._by_position, adds_loss=True)


class _FromModule(FromModel):
    def __init__(self, job: Job, report: Reporter, device: Device, model: _Given) -> None:
        super().__init__(job, report, device.lacks_dtypes)
        self._model = model

    def model(self) -> Model:
        return self._model

    def step(self, task: Task, model: nn.Module, batch: Tensors, ids: list[str] | None) -> tuple[Step, Classes | None]:
        return super().step(_PlainTask(self._model), model, batch, ids)
