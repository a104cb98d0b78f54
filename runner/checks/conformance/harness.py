"""What a case works with. Its oracle is a plain PyTorch loop and not the reference, so `cpu` can fail too."""

from __future__ import annotations

import functools
import itertools
from contextlib import nullcontext
from pathlib import Path
from typing import Sequence

import torch

from runner.checks.judging import Observed, Rules, Subject, compare, conclude
from runner.checks.rounding import FORMATS, Rounding, roundings
from runner.data import BatchSource
from runner.devices.base import Device, Executable, Outcome
from runner.step import Step, Tensors, snapshot

STEPS = 4


class Broken(Exception):
    """The device breaks a promise."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


class Bench:
    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self._folder = device, folder
        self.blind: str | None = None  # why a comparison could not have failed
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
        """Against as many steps of the plain loop from the step's weights: all outputs, and the weights' changes."""
        expect(len(outcomes) == STEPS, f"{STEPS} steps gave {len(outcomes)} outcomes")
        expect(all(outcome.seconds > 0 for outcome in outcomes), "a step took no time")
        needed = {"loss"} if step.training else {"loss", "logits"}
        expect(needed <= outcomes[0].outputs.keys(), f"the outputs are {list(outcomes[0].outputs)}")
        weights, initial = executable.read_state().weights, snapshot(step.weights())
        expect(weights.keys() >= step.trainable().keys(), "the state lacks a parameter")

        def observe(outputs: Sequence[Tensors], after: Tensors) -> Observed:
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
        # What stays as it is, such as a frozen weight, has no size to measure by, and must not move at all.
        if unjudged := [each for each in comparisons if each.measured.size and not each.judged]:
            self.blind = self.blind or conclude(unjudged, rules).check.reason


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
