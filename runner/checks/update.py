"""`update`: tests the optimizer by itself.

A second program has the model's parameters and the job's optimizer, but a loss whose gradients are its inputs. So no
error of a forward or backward pass blurs the comparison, and each term of the update can be made to stand out.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Mapping, NamedTuple

import torch
from torch import Tensor, nn

from runner.checks import own_update
from runner.checks.changes import RATES, comparable_slot, update_subject
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Judge, Observed, Resolution, Rules, Slack, Subject, conclude
from runner.checks.readings import read_steps, with_plain_sgd
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.measuring import dot
from runner.protocol.optimizer import Schedule
from runner.reference.update import Updated, update
from runner.step import State, Step, Tensors, slot_name

LATE = 1000  # a step at which Adam's second bias correction is still far from both of its ends
DECAYED_WEIGHT, DECAYED_SHARE = 2.0**-10, 0.25  # a small weight, so that its decay leaves little momentum
ROW_EXPONENTS = 24  # the gradients span so many powers of two, so that some lie below Adam's eps


class Stage(NamedTuple):
    when: str
    number: int
    schedule: Schedule
    norm: float  # of the gradients, roughly. With zero, only the weight decay acts


class GivenGradients(nn.Module):
    """The gradient of each parameter, seen as a matrix, is the outer product of the first `rows` and `columns`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, rows: Tensor, columns: Tensor) -> Tensors:
        parameters = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        gradients = _outer_products(parameters, rows, columns)
        terms = [(p * gradients[name]).sum() for name, p in parameters.items()]
        return {"loss": sum(terms[1:], terms[0])}


def check(given: Given) -> Finding:
    if own_update.applies(given):
        return own_update.check(given)
    job_step, rules, can_reset = given.step, given.rules, given.can_reset
    step = dataclasses.replace(
        job_step.one_pass(),
        module=GivenGradients(job_step.module),
        root=f"module.{job_step.root}".rstrip("."),
        sample=_seeded_factors(job_step, rules),
    )
    stages = _stages(step, can_reset)
    step = dataclasses.replace(step, schedule=stages[0].schedule)
    place = given.reference.place
    gradients = _outer_products(step.trainable(), step.sample["rows"].to(place), step.sample["columns"].to(place))
    with given.compile(step, "update", "") as executable:
        finding = conclude(_compare_stages(executable, step, stages, gradients, rules), rules)
    if finding.check.passed is False and can_reset and step.optimizer and step.optimizer.slots:
        # The optimizer is right if its state agrees with the gradients that the device really computes.
        with given.compile(plain := with_plain_sgd(step, rules.format), "update", "") as executable:
            read = next(read_steps(executable, plain)).gradients
        own = {name: read[name].to(place) if name in read else x for name, x in gradients.items()}
        if not 0 < _norm(own) < math.inf:
            return finding
        with given.compile(step, "update", "") as executable:
            again = conclude(_compare_stages(executable, step, stages, own, rules), rules)
        if again.check.passed:
            return again.noting(["the device computes other gradients than it is given; these are its own"])
    return finding.noting([] if can_reset else ["the optimizer's state cannot be read or set, so only weights count"])


def _stages(step: Step, can_reset: bool) -> list[Stage]:
    assert step.optimizer
    optimizer, schedule = step.optimizer, step.schedule
    if not schedule.peak:
        schedule = dataclasses.replace(schedule, peak=RATES[optimizer.name])
    late = schedule.steps - 1 if schedule.warmup is not None else max(schedule.steps - 1, LATE)
    limit = optimizer.max_grad_norm or 1.0
    if not can_reset and optimizer.name == "adamw":  # which then counts the steps that it has taken
        late = 3
    numbers = (0, 1, late) if can_reset else (1, 2, late)
    # The second step's gradients are small: they are not clipped, and beside them the momentum counts most.
    norms = (4 * limit, limit / 8, limit / 2)
    # At the job's own rate, the decay may be too small to change a float32 weight.
    decay = Stage(" by weight decay", 0, Schedule(DECAYED_SHARE / (optimizer.weight_decay or 1)), 0.0)
    if not can_reset and schedule.warmup is None:
        schedule = decay.schedule  # another rate may take another program, which the hidden state would not follow
    return [decay, *(Stage(f" in step {number + 1}", number, schedule, norm) for number, norm in zip(numbers, norms))]


def _compare_stages(
    executable: Executable, step: Step, stages: list[Stage], gradients: Tensors, rules: Rules
) -> list[Comparison]:
    expected, full_norm = _Expected(step, gradients), _norm(gradients)
    comparisons: list[Comparison] = []
    for taken, stage in enumerate(stages):
        factor = (-1) ** taken * 2.0 ** round(math.log2(stage.norm / full_norm)) if stage.norm else 0.0
        comparisons += _compare_stage(executable, step, stage, factor, expected, rules)
        if not all(each.passed for each in comparisons):
            break
    return comparisons


def _compare_stage(
    executable: Executable, step: Step, stage: Stage, factor: float, expected: _Expected, rules: Rules
) -> list[Comparison]:
    start = 0.0 if stage.norm else DECAYED_WEIGHT  # from zero, a weight's change is exact however small the rate
    before = {name: torch.tensor(start).to(p.dtype).expand(p.shape) for name, p in step.trainable().items()}
    executable.write_state(State(before, step=stage.number))
    batch = {**step.sample, "columns": step.sample["columns"] * factor}
    list(executable.run(BatchSource.repeating(batch), 1, schedule=stage.schedule, randomness=False))
    sides = executable.live_state(), expected.take_step(start, factor, stage)
    resolutions = {update_subject(name): Resolution.of(x) for name, x in before.items() if start}

    def slack(subject: Subject) -> Slack:
        return Slack(resolutions.get(subject, Resolution()))

    actual, wanted = (_observe(side, start, expected.place) for side in sides)
    return Judge(actual, wanted, rules, slack=slack, when=stage.when).settle(())


def _norm(gradients: Tensors) -> float:
    distinct = {id(x): x for x in gradients.values()}
    squares = {key: dot(x, x) for key, x in distinct.items()}
    return math.sqrt(sum(squares[id(x)] for x in gradients.values()))


class _Expected:
    """torch's optimizer, in float32 or wider. Parameters that share their gradient share their whole course."""

    def __init__(self, step: Step, gradients: Tensors) -> None:
        assert step.optimizer
        self._spec, self._courses = step.optimizer, {name: id(x) for name, x in gradients.items()}
        self._gradients = {id(x): x.to(torch.promote_types(x.dtype, torch.float32)) for x in gradients.values()}
        self._last: dict[int, Updated] = {}
        norms = {course: x.norm() for course, x in self._gradients.items()}
        self._norm = torch.stack([norms[course] for course in self._courses.values()]).norm()
        self.place = self._norm.device

    def take_step(self, start: float, factor: float, stage: Stage) -> State:
        """From weights that are all `start`, with the gradients times `factor`."""
        spec, rate = self._spec, stage.schedule.rate(stage.number)
        if spec.max_grad_norm is not None:  # as torch's clip_grad_norm_ does
            factor *= float((spec.max_grad_norm / (self._norm * abs(factor) + 1e-6)).clamp(max=1))
        for course, gradient in self._gradients.items():
            slots = self._last.pop(course).slots if course in self._last else {}
            weight = gradient.new_full((), start).expand(gradient.shape)
            self._last[course] = update(spec, weight, gradient * factor, slots, rate, stage.number)
        updated = {name: self._last[course] for name, course in self._courses.items()}
        slots = {slot_name(name, slot): x for name, each in updated.items() for slot, x in each.slots.items()}
        return State({name: each.weight for name, each in updated.items()}, slots)


def _observe(state: State, start: float, place: torch.device) -> Observed:
    def change(name: str) -> Tensor:
        weight = state.weights[name].to(place)
        return weight - start if start else weight

    changes = {update_subject(name): functools.partial(change, name) for name in state.weights}
    slots = {update_subject(key): functools.partial(comparable_slot, state.slots, key, place) for key in state.slots}
    return {**changes, **slots}


def _as_matrix(p: Tensor) -> tuple[int, int]:
    rows = p.shape[0] if p.ndim else 1
    return rows, p.numel() // max(rows, 1)


def _outer_products(parameters: Mapping[str, Tensor], rows: Tensor, columns: Tensor) -> Tensors:
    """Parameters of one shape and type share a tensor, which saves memory and is quicker to trace."""
    by_kind, products = {}, {}
    for name, p in parameters.items():
        kind = (*map(int, p.shape), p.dtype)
        if kind not in by_kind:
            height, width = _as_matrix(p)
            by_kind[kind] = (rows[:height, None] * columns[None, :width]).reshape(p.shape).to(p.dtype)
        products[name] = by_kind[kind]
    return products


def _seeded_factors(step: Step, rules: Rules) -> Tensors:
    """Powers of two and numbers of two bits, whose products are exact in every format."""
    heights, widths = zip(*map(_as_matrix, step.trainable().values()))
    generator = torch.Generator().manual_seed(step.seed)
    exponents = torch.randint(1 if rules.format.smallest else ROW_EXPONENTS, (max(heights),), generator=generator)
    exponents[::2] = 0
    exponents[[height - 1 for height in heights]] = 0  # kernels often get the last row wrong, so it must be large
    digits = torch.tensor([-3.0, -2, -1, 1, 2, 3])[torch.randint(6, (max(widths),), generator=generator)]
    return {"rows": 2.0**-exponents, "columns": digits}
