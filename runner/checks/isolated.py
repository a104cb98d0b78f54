"""What the checks share that compile a program of their own: their input, reading gradients, and naming wrong layers.

A device shows gradients only through its update. So a step whose gradients are needed gets plain SGD.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Callable, ContextManager, Iterator

import torch

from runner.checks.judging import Finding, Rules, worst_first
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import JobError, listing
from runner.formats import Format
from runner.host.memory import spill
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import State, Step, Tensors

OUTSIDE = "(loss)"  # in place of a module's name: the code around a classifier


# Compiles a step that is derived from the job's, and frees it after the block. It takes a name for the program, and
# a text that distinguishes it from others of that name in the cache.
Compile = Callable[[Step, str, str], ContextManager[Executable]]


class ProgramFails(JobError):
    """The device cannot compile or run a check's own program. That says nothing against the job's step."""


@dataclass(frozen=True)
class CheckInput:
    step: Step  # the job's own. A check derives its program from it
    compile: Compile
    rules: Rules
    is_random: bool  # the model draws random numbers
    loss_only: bool  # Device.trains_with_loss_alone
    can_reset: bool  # the optimizer's state can be read and set
    executable: Executable | None = None  # the job's own program
    agrees: bool = False  # parity has passed, and no other comparison has failed
    why_no_reference: str | None = None  # if eager PyTorch cannot repeat the model's passes


def name_wrong_layers(step: Step, finding: Finding) -> Finding:
    """The reason gives the worst layer with its phase, and a note gives each other one."""
    check, modules = finding.check, dict(step.model.named_modules())
    if check.passed is not False:
        return finding
    reasons: dict[str, str] = {}
    for each in worst_first([each for each in finding.comparisons if not each.passed]):
        name = each.subject.module
        layer = "the loss" if name == OUTSIDE else f"{name or 'the model'} ({type(modules[name]).__name__})"
        reasons.setdefault(f"{layer} {each.subject.phase}", each.complaint())
    first, *others = (f"{layer}: {complaint}" for layer, complaint in reasons.items())
    reason = first + (f"; also wrong: {listing(list(reasons)[1:], shown=3)}" if others else "")
    return dataclasses.replace(finding, check=dataclasses.replace(check, reason=reason, notes=[*others, *check.notes]))


# A power of two, so that the product is exact, and so large that the weight's old value hardly disturbs it.
RATE, HALF_RATE = 2.0**20, 2.0**6


@dataclass(frozen=True)
class Reading:
    outputs: Tensors
    gradients: Tensors  # of the parameters that the device can read back
    buffers: Tensors  # after the step


def with_plain_sgd(step: Step, number_format: Format) -> Step:
    if not step.training:
        return step
    rate = HALF_RATE if number_format.name == "fp16" else RATE  # which would overflow
    return dataclasses.replace(step, optimizer=Optimizer("sgd", rate), schedule=Schedule(rate))


def read_steps(executable: Executable, step: Step, *, randomness: bool = False) -> Iterator[Reading]:
    """Yields one reading for each step, always from the initial weights. `step` must come from `with_plain_sgd`."""
    initial, trainable = {name: x.detach() for name, x in step.weights().items()}, step.trainable()
    buffers, rate = [name for name, _ in step.model.named_buffers()], step.schedule.peak
    while True:
        [outcome] = executable.run(BatchSource.repeating(step.sample), 1, randomness=randomness)
        after = executable.read_state() if trainable or buffers else State({})
        moved, restored = dict(after.weights), State({name: initial[name] for name in after.weights}, step=after.step)
        del after  # so that each weight is freed once its gradient is known
        names = [name for name in moved if name in trainable]
        gradients = spill((name, _gradient(initial[name], moved.pop(name), rate)) for name in names)
        yield Reading(outcome.outputs, gradients, {name: moved[name] for name in buffers if name in moved})
        executable.write_state(restored)


def _gradient(before: torch.Tensor, after: torch.Tensor, rate: float) -> torch.Tensor:
    return (after.to(torch.promote_types(after.dtype, torch.float32)) - before).div_(-rate)
