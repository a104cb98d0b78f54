"""A candidate on a device that compiles it. There it is a step, whose update shows its gradients."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Collection

import torch
from torch import Tensor, nn

from runner.checks.judging import Rules
from runner.checks.pair.sides import Arguments, Caller, Case, Results, Side, as_results, incoming_gradient
from runner.checks.readings import Reading, read_steps, with_plain_sgd
from runner.devices.base import Device, Executable
from runner.devices.pytorch import places
from runner.errors import InvalidInput, listing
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
    def __init__(self, eager: Caller, arguments: Arguments, seed: int) -> None:
        if eager.captured:
            raise InvalidInput(f"a device cannot find the gradient of {listing(eager.captured)}; make it an argument")
        self._side, self._arguments, self._seed = eager.side, arguments, seed
        self._programs: list[tuple[Step, Executable]] = []  # the first gives the outputs, and the last the gradients

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(each for _, program in self._programs for each in program.fallbacks))

    def compile(self, device: Device, outputs: Tensors, rules: Rules, folder: Path) -> None:
        """`outputs` are those to compare, as the original gives them for the sample."""
        self._keys = list(outputs)
        self._incoming = {
            f"{INCOMING}{number}": incoming_gradient(key, y, self._seed).float().cpu()
            for number, (key, y) in enumerate(outputs.items())
            if y.requires_grad
        }
        module = places.move(_AsStep(self._side.copy({}), self._arguments, self._keys), places.HOST)
        steps = [Step(module, self._batch(Case("", self._arguments.tensors)), seed=self._seed)]
        if self._incoming:
            training = with_plain_sgd(dataclasses.replace(steps[0], optimizer=Optimizer("sgd", 1.0)), rules.format)
            steps = [*steps, training] if device.trains_with_loss_alone else [training]
        for step in steps:
            (own := folder / "compile" / ("train" if step.training else "infer")).mkdir(parents=True)
            self._programs.append((step, device.compile(step.copy(), own)))

    def close(self) -> None:
        for _, program in self._programs:
            program.close()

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
        incoming = {key: case.as_incoming(x) for key, x in self._incoming.items()}
        tensors = (case.layout(x.cpu()) if case.layout else x.cpu() for x in case.tensors.values())
        return {**{f"{ARGUMENT}{number}": x for number, x in enumerate(tensors)}, **incoming}
