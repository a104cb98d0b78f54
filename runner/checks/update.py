"""`update`: tests the optimizer by itself.

A second program has the model's parameters and the job's optimizer, but a loss whose gradients are its inputs. So no
error of a forward or backward pass blurs the comparison, and each term of the update can be made to stand out.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from runner.checks.isolated import CheckInput, read_steps, with_plain_sgd
from runner.checks.judging import Comparison, Finding, Observed, Resolution, Rules, Subject, compare, conclude
from runner.checks.step_parity import RATES
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.devices.pytorch.executable import torch_optimizer
from runner.host.memory import host_copy, page_out, release_free_memory, spill
from runner.protocol.optimizer import Schedule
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
        gradients, terms = {}, []
        for p in (p for p in self.module.parameters() if p.requires_grad):
            kind = (*map(int, p.shape), p.dtype)
            if kind not in gradients:  # parameters of one shape share a product, which is quicker to trace
                gradients[kind] = _outer(p, rows, columns)
            terms.append((p * gradients[kind]).sum())
        return {"loss": sum(terms[1:], terms[0])}


def check(given: CheckInput) -> Finding:
    job_step, rules, can_reset = given.step, given.rules, given.can_reset
    step = dataclasses.replace(
        job_step.one_pass(),
        module=GivenGradients(job_step.module),
        root=f"module.{job_step.root}".rstrip("."),
        sample=_seeded_factors(job_step, rules),
    )
    stages = _stages(step, can_reset)
    step = dataclasses.replace(step, schedule=stages[0].schedule)
    gradients = spill((name, _outer(p, **step.sample)) for name, p in step.trainable().items())
    with given.compile(step, "update", "") as executable:
        finding = conclude(_compare_stages(executable, step, stages, gradients, rules), rules)
    if finding.check.passed is False and can_reset and step.optimizer and step.optimizer.slots:
        # The optimizer is right if its state agrees with the gradients that the device really computes.
        with given.compile(plain := with_plain_sgd(step, rules.format), "update", "") as executable:
            own = {**gradients, **next(read_steps(executable, plain)).gradients}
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
    # Adam counts the steps that it has taken, unless its state can be set.
    numbers = (0, 1, late) if can_reset else (1, 2, 3 if optimizer.name == "adamw" else late)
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
    host = _HostOptimizer(step)
    full_norm = _norm(gradients)

    def compare_stage(stage: Stage, factor: float) -> list[Comparison]:
        """A function, so that its copies of the state are freed before the next stage makes its own."""
        # From zero, a weight's change is exact however small the rate.
        start = 0.0 if stage.norm else DECAYED_WEIGHT
        before = {name: torch.tensor(start).to(p.dtype).expand(p.shape) for name, p in step.trainable().items()}
        executable.write_state(State(before, step=stage.number))
        batch = {**step.sample, "columns": step.sample["columns"] * factor}
        list(executable.run(BatchSource.repeating(batch), 1, schedule=stage.schedule, randomness=False))
        release_free_memory()
        expected = host.take_step(before, gradients, factor, stage.schedule.rate(stage.number), stage.number)
        release_free_memory()
        weights = {} if stage.norm else {_subject(name): Resolution.of(x) for name, x in before.items()}
        seen = [
            _observe(state, None if stage.norm else DECAYED_WEIGHT) for state in (executable.read_state(), expected)
        ]
        return compare(seen[0], seen[1], (), rules, resolutions=weights, when=stage.when)

    comparisons: list[Comparison] = []
    for taken, stage in enumerate(stages):
        factor = (-1) ** taken * 2.0 ** round(math.log2(stage.norm / full_norm)) if stage.norm else 0.0
        comparisons += compare_stage(stage, factor)
        if not all(each.passed for each in comparisons):
            break
    return comparisons


def _norm(gradients: Tensors) -> float:
    return math.sqrt(sum(float(gradient.double().square().sum()) for gradient in gradients.values()))


class _HostOptimizer:
    """torch's own, on a float32 copy of the parameters."""

    def __init__(self, step: Step) -> None:
        self._step = step.copy()
        for parameter in self._step.trainable().values():
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
        self._optimizer = torch_optimizer(self._step)
        self._take_weights()

    def take_step(self, weights: Tensors, gradients: Tensors, factor: float, rate: float, number: int) -> State:
        parameters, spec = self._step.trainable(), self._step.optimizer
        assert spec
        for name, parameter in parameters.items():
            parameter.data = host_copy(weights[name].to(parameter.dtype))
            parameter.grad = (gradients[name] * factor).to(parameter.dtype)
            page_out()
            if "step" in self._optimizer.state[parameter]:
                self._optimizer.state[parameter]["step"].fill_(number)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._step.clip_gradients()
        self._optimizer.step()
        self._optimizer.zero_grad()
        state = self._optimizer.state
        slots = {slot_name(name, slot): state[p][slot] for name, p in parameters.items() for slot in spec.slots}
        return State(self._take_weights(), slots)

    def _take_weights(self) -> Tensors:
        """Each step is given its weights, so none are kept while the device takes its own."""
        weights = {}
        for name, parameter in self._step.trainable().items():
            weights[name], parameter.data = parameter.data, parameter.new_empty(0)
        return weights


def _observe(state: State, start: float | None) -> Observed:
    observed: Observed = {}
    for name, x in state.weights.items():
        observed[_subject(name)] = x.detach if start is None else functools.partial(torch.sub, x, start)
    for name, x in state.slots.items():
        # The root of Adam's second moment, so that its error is on the gradient's scale.
        observed[_subject(name)] = x.sqrt if name.endswith("_sq") else x.detach
    return observed


def _subject(name: str) -> Subject:
    parameter, _, slot = name.partition(":")
    phrase = f"optimizer state {name}" if slot else f"the change of {name}"
    return Subject("update", phrase, parameter.rpartition(".")[0], "update")


def _as_matrix(p: Tensor) -> tuple[int, int]:
    rows = p.shape[0] if p.ndim else 1
    return rows, p.numel() // max(rows, 1)


def _outer(p: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    height, width = _as_matrix(p)
    return (rows[:height, None] * columns[None, :width]).reshape(p.shape).to(p.dtype)


def _seeded_factors(step: Step, rules: Rules) -> Tensors:
    """Powers of two and numbers of two bits, whose products are exact in every format."""
    heights, widths = zip(*map(_as_matrix, step.trainable().values()))
    generator = torch.Generator().manual_seed(step.seed)
    exponents = torch.randint(1 if rules.format.smallest else ROW_EXPONENTS, (max(heights),), generator=generator)
    exponents[::2] = 0
    exponents[[height - 1 for height in heights]] = 0  # kernels often get the last row wrong, so it must be large
    digits = torch.tensor([-3.0, -2, -1, 1, 2, 3])[torch.randint(6, (max(widths),), generator=generator)]
    return {"rows": 2.0**-exponents, "columns": digits}
