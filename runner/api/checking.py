"""`runner.check`: the command line's checks, in the caller's process."""

from __future__ import annotations

import dataclasses
import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from runner.api.arguments import Plain, Sample, as_batch, as_optimizer, lacks_loss, outside_callers_modes
from runner.api.devices import find_device
from runner.api.torch_settings import TorchSettings
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, describe
from runner.host.seeding import seeded
from runner.model import InputSpec, Model
from runner.modes.requirement import check_requirement
from runner.modes.run import run_mode
from runner.protocol.events import Reporter
from runner.protocol.job import Job, Mode, Plugin, WeightsSource
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import COMPARISONS, Check, Evidence, Located, Placement, Result
from runner.step import Step, Tensors, snapshot
from runner.storage.results import read_tensors
from runner.tasks.base import Classes, Task
from runner.workload.from_model import FromModel

log = logging.getLogger(__name__)

MODE_KEYS = ("steps", "tolerance", "layers", "compare_steps", "require")
NUMBERS = ("norm", "error", "limit", "scale_error", "scale_limit", "element_error", "element_limit")


@dataclass(frozen=True, repr=False)
class Checked:
    """True if the device was compared with eager PyTorch, and passed."""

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
            left_out = [name for name, check in self.checks.items() if _is_left_out(name, check)]
            return f"<passed: {self.evidence}{', without ' + ' and '.join(left_out) if left_out else ''}>"
        wrong: dict[str, float] = {}
        for row in (row for row in self.tensors if (row["check"], row["result"]) == ("layers", "failed")):
            layer = f"{row['module'] or 'the model'} {row['phase']}"
            error = math.inf if row["error"] is None or math.isnan(row["error"]) else row["error"]
            wrong[layer] = max(wrong.get(layer, 0.0), error)
        if not wrong or math.inf in wrong.values():  # only the message can say what is wrong with such a tensor
            return f"<failed: {self.message}>"
        return f"<failed: {', '.join(f'{layer} is off by {x:.3g}' for layer, x in wrong.items())}>"

    def __str__(self) -> str:
        lines = [repr(self)]
        for name, check in self.checks.items():
            if not check.passed:
                outcome = "not run" if check.passed is None else "failed"
                lines += [f"{name} {outcome}: {check.reason}", *(f"  {note}" for note in check.notes)]
        return "\n".join([*lines, *([f"Located: {self.located.message}"] if self.located else [])])


def _is_left_out(name: str, check: Check) -> bool:
    return check.passed is None and (name == "layers" or (name in COMPARISONS and check.due))


@outside_callers_modes()
def check(
    module: nn.Module,
    sample: Sample,
    *,
    device: str | type[Device],
    optimizer: Optimizer | Mapping[str, Any] | None = None,
    seed: int = 0,
    locate: bool = False,
    folder: str | Path | None = None,
    **keys: Any,
) -> Checked:
    """Run the checks of `mode=infer` on a copy of `module` or, with an optimizer, those of `mode=train`.

    `folder` keeps the job's files. `keys` are those of `runner.compile`, and MODE_KEYS.
    A module that returns no loss is trained towards fixed targets. A failure is also logged in full.
    """
    spec = as_optimizer(optimizer)
    mode = _mode("train" if spec else "infer", {key: keys.pop(key) for key in MODE_KEYS if key in keys})
    with ExitStack() as stack:
        stack.enter_context(TorchSettings().applied())
        stack.enter_context(seeded(seed))
        folder = _empty(Path(folder)) if folder else stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-"))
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
    if keys.get("require") not in (None, "matched", "ran"):
        raise InvalidInput('require must be "matched" or "ran"')
    tolerance = keys.get("tolerance")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise InvalidInput(
            f"tolerance must be at least 0 and below 1, which is the error of a tensor of zeros, not {tolerance!r}"
        )
    if keys.get("layers") not in (None, True, False):
        raise InvalidInput("layers must be True or False")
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
    work = dataclasses.replace(work, has_made_up_loss=work.step.training and lacks_loss(work.step))
    try:
        run_mode(job, work, job.device, device, report)
        check_requirement(job, report)
        message = report.failure()
        if not message and (parity := report.checks["parity"]).passed is None:
            message = f"nothing was compared, since {parity.reason}"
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
