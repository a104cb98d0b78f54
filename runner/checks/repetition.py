"""The same step twice: `repeatable` on one executable, and `reload` on one that went through a file."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from runner.checks.judging import Finding, Rules, compare, conclude
from runner.checks.observing import StepView
from runner.checks.rounding import FORMATS
from runner.checks.step_parity import RATES
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.optimizer import Schedule
from runner.result import Check
from runner.step import State, Step, Tensors


@dataclass(frozen=True)
class Taken:
    outputs: Tensors
    after: State


def take_step(executable: Executable, step: Step, before: State, *, randomness: bool = False) -> Taken:
    """On the sample, from `before`, which is the executable's state and is again afterwards."""
    # An optimizer's state that cannot be put back would tell the second step from the first.
    resettable = step.optimizer is not None and bool(before.slots or not step.optimizer.slots)
    schedule = Schedule(RATES[step.optimizer.name] if step.optimizer and resettable else 0.0)
    source = BatchSource.repeating(step.sample)
    *_, outcome = executable.run(source, step.device_iterations, schedule=schedule, randomness=randomness)
    after = executable.read_state() if step.training else State({})
    executable.write_state(before)
    return Taken(outcome.outputs, after)


def repeatable(executable: Executable, step: Step) -> tuple[Finding, Tensors]:
    """Also returns the step's outputs."""
    before = executable.read_state()
    first, second = (take_step(executable, step, before) for _ in range(2))
    return agreement(step, before, first, second), first.outputs


def agreement(step: Step, before: State, first: Taken, second: Taken) -> Finding:
    """Within parity's floors, since sums on a parallel device may come in another order each time."""
    ones, others = ({**taken.outputs, **taken.after.weights, **taken.after.slots} for taken in (first, second))
    if ones.keys() != others.keys():
        return Finding(Check(False, reason=f"only one of the two has {min(ones.keys() ^ others.keys())}"))
    if all(_same_bits(tensor, others[name]) for name, tensor in ones.items()):
        return Finding(Check(True, 0.0, reason="the same, bit for bit", largest_error=0.0))
    view = StepView(step, before, first.after)
    seen = [view.observe(taken.outputs, taken.after) for taken in (second, first)]
    rules = Rules(FORMATS["fp32"])
    return conclude(compare(seen[0], seen[1], None, rules, resolutions=view.resolutions), rules)


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other) or (one.shape == other.shape and bool(one.isclose(other, 0, 0, True).all()))
