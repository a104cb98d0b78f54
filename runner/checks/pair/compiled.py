"""A candidate on a device that compiles it. There it is a step, whose update shows its gradients."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Collection

import torch
from torch import Tensor, nn

from runner.checks.pair.sides import Arguments, Case, Results, Side, as_results, incoming_gradient
from runner.checks.readings import Reading, read_steps, with_plain_sgd
from runner.devices.base import Device, Executable
from runner.devices.pytorch import places
from runner.formats import Format
from runner.protocol.optimizer import Optimizer
from runner.step import Step, Tensors

ARGUMENT, INCOMING, OUTPUT, MODULE = "argument_", "incoming_", "output_", "side.module."


class _AsStep(nn.Module):
    """A parameter of zeros is added to each argument that needs a gradient. Numbers are names that any device takes."""

    def __init__(self, side: Side, arguments: Arguments, keys: list[str]) -> None:
        super().__init__()
        self.side, self.names, self.keys = side, list(arguments.tensors), keys
        self.differentiated = list(arguments.differentiated)
        self.offsets = nn.ParameterList(torch.zeros_like(arguments.tensors[name]) for name in self.differentiated)

    def train(self, mode: bool = True) -> _AsStep:
        """The candidate stays in the mode in which it was given."""
        self.training = mode
        return self

    def forward(self, **batch: Tensor) -> Tensors:
        tensors = {name: batch[f"{ARGUMENT}{number}"].clone() for number, name in enumerate(self.names)}
        for name, offset in zip(self.differentiated, self.offsets):
            tensors[name] = tensors[name] + offset
        returned = self.side(tensors)
        outputs = {f"{OUTPUT}{number}": returned[key] for number, key in enumerate(self.keys)}
        used = {key: batch[name] for key in outputs if (name := key.replace(OUTPUT, INCOMING)) in batch}
        terms = [(outputs[key].float() * incoming).sum() for key, incoming in used.items()]
        return {**outputs, "loss": sum(terms[1:], terms[0])} if terms and self.training else outputs


class CompiledCandidate:
    def __init__(self, side: Side, arguments: Arguments, device: Device, stack: ExitStack, folder: Path) -> None:
        self._side, self._arguments, self._device, self._stack, self._folder = side, arguments, device, stack, folder
        self._programs: list[tuple[Step, Executable]] = []  # the first gives the outputs, and the last the gradients

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(each for _, program in self._programs for each in program.fallbacks))

    def compile(self, outputs: Tensors, keys: Collection[str], number_format: Format, seed: int) -> None:
        """`outputs` are the original's on the sample."""
        self._keys = [key for key in outputs if key in keys]
        self._incoming = {
            f"{INCOMING}{number}": incoming_gradient(key, outputs[key], seed).float().cpu()
            for number, key in enumerate(self._keys)
            if outputs[key].requires_grad
        }
        module = places.move(_AsStep(self._side.copy({}), self._arguments, self._keys), places.HOST)
        steps = [Step(module, self._batch(Case("", self._arguments.tensors)), seed=seed)]
        if self._incoming:
            training = with_plain_sgd(dataclasses.replace(steps[0], optimizer=Optimizer("sgd", 1.0)), number_format)
            steps = [*steps, training] if self._device.trains_with_loss_alone else [training]
        for number, step in enumerate(steps):
            (folder := self._folder / "compile" / str(number)).mkdir(parents=True)
            self._programs.append((step, self._stack.enter_context(closing(self._device.compile(step.copy(), folder)))))

    def results(self, case: Case, keys: Collection[str], seed: int) -> Results:
        readings = [self._read(step, program, case) for step, program in self._programs]
        found, gradients = readings[0].outputs, readings[-1].gradients
        outputs = {key: found[name] for number, key in enumerate(self._keys) if (name := f"{OUTPUT}{number}") in found}
        named = {name: f"offsets.{number}" for number, name in enumerate(self._arguments.differentiated)}
        named.update({key[len(MODULE) :]: key for key in gradients if key.startswith(MODULE)})
        buffers = {key[len(MODULE) :]: x for key, x in readings[-1].buffers.items()}
        return as_results(outputs, buffers, {name: gradients[key] for name, key in named.items() if key in gradients})

    def _read(self, step: Step, program: Executable, case: Case) -> Reading:
        weights = {MODULE + name: x.cpu() for name, x in case.weights.items()}
        step = dataclasses.replace(step.shared(weights), sample=self._batch(case))
        program.write_state(step.initial_state())
        return next(read_steps(program, step))

    def _batch(self, case: Case) -> Tensors:
        tensors = (case.layout(x.cpu()) if case.layout else x.cpu() for x in case.tensors.values())
        return {**{f"{ARGUMENT}{number}": x for number, x in enumerate(tensors)}, **self._incoming}
