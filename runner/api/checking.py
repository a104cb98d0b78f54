"""`runner.check`: the command line's checks, in the caller's process."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, cast

import torch

from runner.api.arguments import (
    AnyOptimizer,
    Plain,
    as_network,
    as_optimizer,
    as_step,
    outside_callers_modes,
    returned_by,
)
from runner.api.checked import Checked
from runner.api.devices import eager_device, find_device
from runner.api.pairs import as_arguments, as_callee, check_pair
from runner.api.replicas import with_ranks, with_replicas
from runner.api.shapes import as_shapes, other_arguments, titled, with_other_samples
from runner.api.torch_settings import TorchSettings
from runner.checks.log import CheckLog
from runner.checks.pair.probing import Pair
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, describe
from runner.host.seeding import seeded
from runner.modes.run import run_job
from runner.protocol.events import Reporter
from runner.protocol.job import Job, Mode
from runner.protocol.result import Placement, Provenance, Result
from runner.reference import find_place
from runner.step import Step
from runner.tasks.outputs import named_outputs
from runner.workload.base import Workload
from runner.workload.first_call import first_call
from runner.workload.from_step import from_step
from runner.workload.quantizing import quantized
from runner.workload.transform import transformed, with_replacement

log = logging.getLogger(__name__)


@outside_callers_modes()
def check(
    module: Callable[..., Any],
    sample: Any,
    *,
    device: str | type[Device] | None = None,
    reference: Callable[..., Any] | None = None,
    transform: str | Callable[..., Any] | None = None,
    transform_args: Mapping[str, Any] | None = None,
    quantize: str | Callable[..., Any] | None = None,
    file: str | Path | None = None,
    optimizer: AnyOptimizer | None = None,
    factory: str | Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    schedule: Literal["linear", "cosine"] | None = None,
    warmup: float | None = None,
    max_grad_norm: float | None = None,
    replicas: int = 1,
    parallel: str | Callable[..., Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    other_samples: Sequence[Any] | None = None,
    seed: int = 0,
    steps: int | None = None,
    compare_steps: int | None = None,
    tolerance: float | None = None,
    layers: bool | None = True,
    gradients: bool = True,
    surrogates: Sequence[str] | None = None,
    hard_inputs: bool = True,
    require: Literal["matched", "ran"] | None = None,
    reference_device: str | torch.device | None = None,
    allow_fallback: bool = True,
    locate: bool = False,
    folder: str | Path | None = None,
    **device_keys: Any,
) -> Checked:
    """Run the checks of `mode=infer` on a copy of `module` or, with an optimizer, those of `mode=train`.

    The keywords are the command line's keys without their group. `folder` keeps the job's files, and `device_keys`
    are those of `runner.compile`. A module that returns no loss is trained towards fixed targets. A failure is also
    logged in full. `optimizer` may be a function of the model and `args` that returns any torch optimizer.
    `other_samples` have other shapes than `sample`, and go through the same program.

    `reference` is the original that `module` replaces. Without an optimizer each may be a function, and their outputs
    and gradients are compared on the sample and on hard inputs. With it or with a `transform`, `device` may be left
    out, and is then eager PyTorch where the sample lies.

    `replicas` processes divide the sample's rows, and `parallel` may be a function as well as its name.
    """
    spec = as_optimizer(
        optimizer, factory=factory, args=args, schedule=schedule, warmup=warmup, max_grad_norm=max_grad_norm
    )
    switches = {"layers": layers is None or layers, "gradients": gradients, "hard_inputs": hard_inputs}
    for key, value in {**switches, "allow_fallback": allow_fallback}.items():
        if value not in (True, False):
            raise InvalidInput(f"{key} must be True or False")
    mode = Mode("train" if spec else "infer", layers=bool(switches["layers"]), gradients=gradients, checkpoint_every=0)
    mode = dataclasses.replace(mode, steps=steps, compare_steps=compare_steps, tolerance=tolerance, require=require)
    mode = dataclasses.replace(mode, surrogates=[surrogates] if isinstance(surrogates, str) else list(surrogates or ()))
    mode = with_replicas(mode, replicas, parallel)
    mode, samples = dataclasses.replace(mode, shapes=as_shapes(shapes)), titled(other_samples)
    _require_valid(mode)
    if quantize and reference is not None:
        raise InvalidInput("quantize changes what both sides compute, so it takes no reference")
    if file and (spec or reference or transform or quantize):
        raise InvalidInput("a file is run as it is, so it takes no optimizer, reference, transform or quantize")
    _require_two_sides(module, device, reference, transform, transform_args)
    with ExitStack() as stack:
        stack.enter_context(TorchSettings().applied())
        stack.enter_context(seeded(seed))
        folder = _empty(Path(folder)) if folder else stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-"))
        plugin, found = find_device(device, device_keys) if device else eager_device(sample, device_keys)
        mode = dataclasses.replace(mode, exporter=found.settings.exporter)
        job = Job(plugin, found.settings, mode, str(folder), reference_device=str(reference_device or "cpu"), seed=seed)
        job = dataclasses.replace(job, optimizer=spec or job.optimizer, locate=locate, allow_fallback=allow_fallback)
        job = dataclasses.replace(job, graph_file=str(Path(file).expanduser()) if file else None)

        def workload() -> Workload:
            shares = {"micro_batches": replicas, "replicas": replicas, "sharded": replicas > 1}
            if reference is not None:
                original = _workload(job, as_step(reference, sample, spec, found, seed=seed, **shares))
                return with_replacement(original, as_network(module, found, training=spec is not None))
            work = _workload(job, as_step(module, sample, spec, found, seed=seed, **shares))
            work = quantized(work, quantize) if quantize else work
            return transformed(work, transform, transform_args or {}) if transform else work

        if reference is None or spec:
            checked = _run(job, found, lambda: with_other_samples(workload(), samples, found), parallel)
        else:
            place = found.eager_place if device else None
            reference_place = find_place(job.reference_device) if reference_device else None
            arguments = as_arguments(sample, reference)
            others = other_arguments(arguments, samples, mode.shapes, reference)
            pair = Pair(as_callee(module), as_callee(reference), arguments, found, place, reference_place, others)
            checked = check_pair(pair, job, hard_inputs=hard_inputs)
    if not checked:
        log.error("%s", checked)
    return checked


def _require_two_sides(module: object, device: object, reference: object, transform: object, arguments: object) -> None:
    if reference is not None and transform is not None:
        raise InvalidInput("give either reference or transform, since each says what the original is")
    if device is None and reference is None and transform is None:
        raise InvalidInput("there is nothing to compare; give a device, a reference or a transform")
    if arguments and not transform:
        raise InvalidInput("transform_args are for a function; give that as transform")
    if reference is not None and not (callable(module) and callable(reference)):
        raise InvalidInput("the candidate and its reference must each be a function or a module")
    if not (transform is None or isinstance(transform, str) or callable(transform)):
        raise InvalidInput("transform must be a function or its dotted path")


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


def _run(job: Job, device: Device, workload: Callable[[], Workload], plan: object) -> Checked:
    """A fault of the caller's input, or a missing device, is raised. Any other error is the device's failure."""
    result = Result(Placement(job.device.name), "", job.mode.name)
    report = Reporter(lambda event: event.apply(result))
    checks = CheckLog(report, Path(job.folder), job.mode.name)
    try:
        work = workload()
        with with_ranks(job, device, work.step, plan) as runs_on:
            run_job(job, work, job.device, runs_on, report, checks)
        message = checks.failure()
        if not message and (parity := result.checks["parity"]).passed is None:
            message = f"nothing was compared, since {parity.reason}"
    except (InvalidInput, DeviceUnavailable):
        raise
    except Exception as error:
        log.info("The job stopped", exc_info=True)
        message = describe(error)
    found = result.checks, checks.rows(), result.located, Provenance.of(result), result.quantization
    return Checked(message is None, result.evidence, message, *found)
