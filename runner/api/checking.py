"""`runner.check`: the command line's checks, in the caller's process."""

from __future__ import annotations

import dataclasses
import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from runner.api.arguments import Plain, Sample, as_optimizer, as_step, outside_callers_modes, returned_by
from runner.api.devices import find_device
from runner.api.torch_settings import TorchSettings
from runner.checks.log import CheckLog
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, describe, listing
from runner.host.seeding import seeded
from runner.modes.run import run_job
from runner.protocol.events import Reporter
from runner.protocol.job import Job, Mode
from runner.protocol.optimizer import Optimizer
from runner.protocol.result import COMPARISONS, Check, Evidence, Located, Placement, Provenance, Result
from runner.step import Step
from runner.tasks.outputs import named_outputs
from runner.workload.base import Workload
from runner.workload.first_call import first_call
from runner.workload.from_step import from_step

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Checked:
    """True if the device was compared with eager PyTorch, and passed."""

    passed: bool
    evidence: Evidence | None
    message: str | None  # why it failed
    checks: dict[str, Check]
    tensors: list[dict[str, Any]]  # the rows of tensors.csv
    located: Located | None
    provenance: Provenance = Provenance()  # noqa: RUF009  (it is frozen)

    @property
    def fallbacks(self) -> Sequence[str]:
        """What the compiler left to something other than the device."""
        return self.provenance.fallbacks or []

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Short, since pytest cuts it at 240 characters."""
        if self.passed:
            left_out = [name for name, check in self.checks.items() if _is_left_out(name, check)]
            parts = [str(self.evidence)]
            if left_out:
                parts.append(f"without {' and '.join(left_out)}")
            if self.fallbacks:
                parts.append(f"with fallbacks: {listing(self.fallbacks, shown=2)}")
            return f"<passed: {', '.join(parts)}>"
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
                lines += [f"{name} {check.status}: {check.reason}", *(f"  {note}" for note in check.notes)]
        lines += [f"fallback: {each}" for each in self.provenance.fallbacks or ()]
        lines += filter(None, [self.provenance.at_fault_reason])
        return "\n".join([*lines, *([f"Located: {self.located.message}"] if self.located else [])])


def _is_left_out(name: str, check: Check) -> bool:
    return check.status == "not run" and (name == "layers" or (name in COMPARISONS and check.due))


@outside_callers_modes()
def check(
    module: nn.Module,
    sample: Sample,
    *,
    device: str | type[Device],
    optimizer: Optimizer | Mapping[str, Any] | None = None,
    seed: int = 0,
    steps: int | None = None,
    compare_steps: int | None = None,
    tolerance: float | None = None,
    layers: bool | None = True,
    require: Literal["matched", "ran"] | None = None,
    reference_device: str | torch.device = "cpu",
    allow_fallback: bool = True,
    locate: bool = False,
    folder: str | Path | None = None,
    **device_keys: Any,
) -> Checked:
    """Run the checks of `mode=infer` on a copy of `module` or, with an optimizer, those of `mode=train`.

    The keywords are the command line's keys without their group. `folder` keeps the job's files, and `device_keys`
    are those of `runner.compile`. A module that returns no loss is trained towards fixed targets. A failure is also
    logged in full.
    """
    spec = as_optimizer(optimizer)
    if layers not in (None, True, False):
        raise InvalidInput("layers must be True or False")
    if allow_fallback not in (True, False):
        raise InvalidInput("allow_fallback must be True or False")
    mode = Mode("train" if spec else "infer", layers=layers is None or bool(layers), checkpoint_every=0)
    mode = dataclasses.replace(mode, steps=steps, compare_steps=compare_steps, tolerance=tolerance, require=require)
    _require_valid(mode)
    with ExitStack() as stack:
        stack.enter_context(TorchSettings().applied())
        stack.enter_context(seeded(seed))
        folder = _empty(Path(folder)) if folder else stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-"))
        plugin, found = find_device(device, device_keys)
        mode = dataclasses.replace(mode, exporter=found.settings.exporter)
        job = Job(plugin, found.settings, mode, str(folder), reference_device=str(reference_device), seed=seed)
        job = dataclasses.replace(job, optimizer=spec or job.optimizer, locate=locate, allow_fallback=allow_fallback)
        checked = _run(job, found, _workload(job, as_step(module, sample, spec, found, seed=seed)))
    if not checked:
        log.error("%s", checked)
    return checked


def _require_valid(mode: Mode) -> None:
    for key, value in {"steps": mode.steps, "compare_steps": mode.compare_steps}.items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InvalidInput(f"{key} must be a positive integer")
    if mode.require not in (None, "matched", "ran"):
        raise InvalidInput('require must be "matched" or "ran"')
    tolerance = mode.tolerance
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise InvalidInput(
            f"tolerance must be at least 0 and below 1, which is the error of a tensor of zeros, not {tolerance!r}"
        )


def _empty(folder: Path) -> Path:
    (folder := folder.expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InvalidInput(f"the folder {folder} is not empty")
    return folder


def _workload(job: Job, step: Step) -> Workload:
    work, plain = from_step(job, step), cast(Plain, step.module)
    plain.adds_loss = step.training and "loss" not in named_outputs(returned_by(work.reference))
    first_call(step, work.place)
    return dataclasses.replace(work, has_made_up_loss=plain.adds_loss)


def _run(job: Job, device: Device, work: Workload) -> Checked:
    """A fault of the caller's input, or a missing device, is raised. Any other error is the device's failure."""
    result = Result(Placement(job.device.name), "", job.mode.name)
    report = Reporter(lambda event: event.apply(result))
    checks = CheckLog(report, Path(job.folder), job.mode.name)
    try:
        run_job(job, work, job.device, device, report, checks)
        message = checks.failure()
        if not message and (parity := result.checks["parity"]).passed is None:
            message = f"nothing was compared, since {parity.reason}"
    except (InvalidInput, DeviceUnavailable):
        raise
    except Exception as error:
        log.info("The job stopped", exc_info=True)
        message = describe(error)
    found = result.checks, checks.rows(), result.located, Provenance.of(result)
    return Checked(message is None, result.evidence, message, *found)
