"""What a conformance case works with: tiny models, their batches, and a comparison with a plain PyTorch loop.

That loop is not the reference of the other checks, so `cpu` can fail too. The models are smooth, so that no flipped
ReLU can explain a difference.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.checks.judging import Observed, Rules, Subject, compare, conclude
from runner.data import BatchSource
from runner.devices.base import Device, Executable, Outcome
from runner.errors import JobError
from runner.formats import FORMATS
from runner.protocol.optimizer import Optimizer, Schedule
from runner.reference.rounding import Rounding, roundings
from runner.step import Step, Tensors, snapshot
from runner.tasks.classification import Classifier

STEPS = 4


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise JobError(complaint)


class Harness:
    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self._folder = device, folder
        self.why_unjudged: str | None = None  # why a comparison could not have failed
        self._folders = itertools.count()
        self._executables: list[Executable] = []

    def folder(self) -> Path:
        (folder := self._folder / str(next(self._folders))).mkdir(parents=True)
        return folder

    def compile(self, step: Step) -> Executable:
        return self.keep(self.device.compile(step.copy(), self.folder()))

    def keep(self, executable: Executable) -> Executable:
        self._executables.append(executable)
        return executable

    def close(self) -> None:
        for executable in self._executables:
            executable.close()

    def follows_torch(self, step: Step, source: BatchSource, executable: Executable | None = None) -> None:
        executable = executable or self.compile(step)
        self.judge(step, source, list(executable.run(source, STEPS)), executable)

    def judge(self, step: Step, source: BatchSource, outcomes: Sequence[Outcome], executable: Executable) -> None:
        """Compare all outputs and weight changes with as many steps of the plain loop, from the step's weights."""
        expect(len(outcomes) == STEPS, f"{STEPS} steps gave {len(outcomes)} outcomes")
        expect(all(outcome.seconds > 0 for outcome in outcomes), "a step took no time")
        needed = {"loss"} if step.training else {"loss", "logits"}
        expect(needed <= outcomes[0].outputs.keys(), f"the outputs are {list(outcomes[0].outputs)}")
        weights, initial = executable.read_state().weights, snapshot(step.weights())
        live = executable.live_state().weights
        is_same = live.keys() == weights.keys() and all(live[name].cpu().equal(x) for name, x in weights.items())
        expect(is_same, "live_state and read_state differ")
        expect(weights.keys() >= step.trainable().keys(), "the state lacks a parameter")

        def observe(outputs: Sequence[Tensors], after: Mapping[str, Tensor]) -> Observed:
            observed: Observed = {}
            for key in outputs[0]:
                observed[Subject("output", key)] = functools.partial(torch.stack, [each[key] for each in outputs])
            for name in after if step.training else ():
                observed[Subject("change", name)] = functools.partial(torch.sub, after[name], initial[name])
            return observed

        rules = Rules(FORMATS[self.device.arithmetic])
        reruns = (observe(*_plain_loop(step, source, rounding)) for rounding in roundings(rules.format))
        actual = observe([outcome.outputs for outcome in outcomes], weights)
        comparisons = compare(actual, observe(*_plain_loop(step, source)), reruns, rules)
        check = conclude(comparisons, rules).check
        expect(check.passed is not False, str(check.reason))
        # A tensor that should not change, such as a frozen weight, has size zero here. It must not move at all.
        if unjudged := [each for each in comparisons if each.measured.size and not each.judged]:
            self.why_unjudged = self.why_unjudged or conclude(unjudged, rules).check.reason


def _plain_loop(step: Step, source: BatchSource, rounding: Rounding | None = None) -> tuple[list[Tensors], Tensors]:
    step, spec, outputs = step.copy(), step.optimizer, []
    optimizer: torch.optim.Optimizer | None = None
    if spec and spec.name == "sgd":
        optimizer = torch.optim.SGD(step.parameter_groups(), spec.lr, spec.momentum)
    elif spec:
        optimizer = torch.optim.AdamW(step.parameter_groups(), spec.lr, (spec.beta1, spec.beta2), spec.eps)
    for number, batch in zip(range(STEPS), source.open()):
        with rounding or nullcontext():
            results = step.module(**batch)
            if optimizer:
                results["loss"].backward()
        if optimizer:
            results.update(step.clip_gradients())
            for group in optimizer.param_groups:
                group["lr"] = step.schedule.rate(number)
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(snapshot(results))
    return outputs, snapshot(step.weights())


SGD = Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1)
BATCH = 8


class Tied(nn.Module):
    """Integer inputs, a tied weight, a frozen one, and a buffer that is a view."""

    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.words, self.scores = nn.Embedding(12, 4), nn.Linear(4, 12)
        self.scores.weight = self.words.weight
        self.scores.bias.requires_grad = False
        self.register_buffer("positions", torch.arange(3).expand(2, 3)[:1], persistent=False)

    def forward(self, input: Tensor, label: Tensor) -> Tensors:  # noqa: A002
        logits = self.scores(self.words(input + self.positions).mean(1).tanh())
        return {"loss": nn.functional.cross_entropy(logits, label), "logits": logits}


def classifier(optimizer: Optimizer | None = None, middle: nn.Module | None = None, seed: int = 0, **more: Any) -> Step:
    """With BatchNorm, unless something else is given in its place."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(2, 4, 3, bias=False), middle or nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5)]
    return _step(Classifier(nn.Sequential(*layers)), pictures(), optimizer, root="network", **more)


def tied() -> Step:
    torch.manual_seed(0)
    return _step(Tied(), words(), SGD)


def pictures(start: int = 0, rows: int = BATCH) -> BatchSource:
    return BatchSource(_batches, {"of_words": False, "rows": rows}, start)


def words() -> BatchSource:
    return BatchSource(_batches, {"of_words": True})


def _step(module: nn.Module, source: BatchSource, optimizer: Optimizer | None, **fields: Any) -> Step:
    step = Step(module, next(source.open()), optimizer, Schedule(optimizer.lr if optimizer else 0.0))
    return dataclasses.replace(step, **fields).copy()


def _batches(of_words: bool, start: int, rows: int = BATCH) -> Iterator[Tensors]:
    for number in itertools.count(start):
        seeded: dict[str, Any] = {"generator": torch.Generator().manual_seed(number)}
        x = torch.randint(10, (rows, 3), **seeded) if of_words else torch.randn(rows, 2, 4, 4, **seeded)
        yield {"input": x, "label": torch.randint(5, (rows,), **seeded)}
