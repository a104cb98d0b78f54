"""A candidate on a device that compiles it. There it is a step, whose update shows its gradients."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Sequence

import torch
from torch import Tensor, nn

from runner.checks.judging import Rules
from runner.checks.pair.probing import Pair
from runner.checks.pair.sides import Arguments, Caller, Case, Incoming, Results, Run, Side, as_results
from runner.checks.readings import Reading, in_shape_of, read_steps, with_plain_sgd
from runner.devices.base import Executable
from runner.devices.pytorch import places
from runner.errors import InvalidInput, listing
from runner.host.marks import mark_varied, marked_axes, marked_like
from runner.protocol.optimizer import Optimizer
from runner.step import Step, Tensors

ARGUMENT, INCOMING, OUTPUT, MODULE = "argument_", "incoming_", "output_", "side.module."


class _AsStep(nn.Module):
    """A parameter of zeros is added to each argument that needs a gradient. Numbers are names that any device takes."""

    def __init__(self, side: Side, samples: Sequence[Arguments], keys: list[str], is_symbolic: bool) -> None:
        """The parameters are large enough for each of the samples."""
        super().__init__()
        arguments, self.is_symbolic = samples[0], is_symbolic
        self.side, self.names, self.keys = side, list(arguments.tensors), keys
        self.differentiated = list(arguments.differentiated)
        largest = (max((each.tensors[name] for each in samples), key=Tensor.numel) for name in self.differentiated)
        self.offsets = nn.ParameterList(torch.zeros_like(x) for x in largest)

    def train(self, mode: bool = True) -> _AsStep:
        """The candidate stays in the mode in which it was given."""
        self.training = mode
        return self

    def forward(self, **batch: Tensor) -> Tensors:
        tensors = {name: batch[f"{ARGUMENT}{number}"].clone() for number, name in enumerate(self.names)}
        for name, offset in zip(self.differentiated, self.offsets):
            tensors[name] = tensors[name] + (in_shape_of(tensors[name], offset) if self.is_symbolic else offset)
        returned = self.side(tensors)
        outputs = {f"{OUTPUT}{number}": returned[key] for number, key in enumerate(self.keys)}
        used = {key: batch[name] for key in outputs if (name := key.replace(OUTPUT, INCOMING)) in batch}
        terms = [(outputs[key].float() * incoming).sum() for key, incoming in used.items()]
        return {**outputs, "loss": sum(terms[1:], terms[0])} if terms and self.training else outputs


class CompiledCandidate:
    def __init__(self, eager: Caller, pair: Pair, drawn: Incoming) -> None:
        if eager.captured:
            raise InvalidInput(f"a device cannot find the gradient of {listing(eager.captured)}; make it an argument")
        self._side, self._pair, self._drawn = eager.side, pair, drawn
        self._programs: list[tuple[Step, Executable]] = []  # the first gives the outputs, and the last the gradients
        self._is_marked = any(map(marked_axes, pair.arguments.tensors.values()))
        self.takes_any_shape = pair.device.is_dynamic_for(pair.arguments.tensors, others_follow=bool(pair.others))
        self._current = [pair.arguments]  # whose arguments other than tensors the programs read

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(each for _, program in self._programs for each in program.fallbacks))

    @property
    def recompiles(self) -> int:
        return max(program.recompiles for _, program in self._programs)

    def compile(self, outputs: Tensors, rules: Rules, folder: Path) -> None:
        """`outputs` are those to compare, as the original gives them for the sample."""
        pair, side, current = self._pair, self._side.copy({}), self._current
        side.rebuilt = lambda tensors: current[0].rebuilt(tensors)
        self._keys, incoming = list(outputs), self._incoming(outputs)
        samples = [pair.arguments, *(pair.others.values() if self.takes_any_shape else ())]
        module = places.move(_AsStep(side, samples, self._keys, self.takes_any_shape), places.HOST)
        batch = self._batch(pair.sample, incoming)
        steps = [Step(module, batch, seed=self._drawn.seed, takes_any_shape=self.takes_any_shape)]
        if incoming:
            training = with_plain_sgd(dataclasses.replace(steps[0], optimizer=Optimizer("sgd", 1.0)), rules.format)
            steps = [*steps, training] if pair.device.trains_with_loss_alone else [training]
        for step in steps:
            (own := folder / "compile" / ("train" if step.training else "infer")).mkdir(parents=True)
            self._programs.append((step, pair.device.compile(step.copy(), own)))

    def close(self) -> None:
        for _, program in self._programs:
            program.close()

    def runner(self, arguments: Arguments, outputs: Tensors) -> Run:
        """As `Caller.results`, for the cases of one sample. `outputs` are the original's for it."""
        incoming = self._incoming(outputs)
        return lambda case, keys, drawn: self._results(arguments, incoming, case)

    def _results(self, arguments: Arguments, incoming: Tensors, case: Case) -> Results:
        self._current[0] = arguments
        readings = [self._read(step, program, case, incoming) for step, program in self._programs]
        found, gradients = readings[0].outputs, readings[-1].gradients
        outputs = {key: found[name] for number, key in enumerate(self._keys) if (name := f"{OUTPUT}{number}") in found}
        named = {
            name: in_shape_of(case.tensors[name].cpu(), gradients[key])
            for number, name in enumerate(self._pair.arguments.differentiated)
            if (key := f"offsets.{number}") in gradients
        }
        named.update({key[len(MODULE) :]: gradients[key] for key in gradients if key.startswith(MODULE)})
        buffers = {key[len(MODULE) :]: x for key, x in readings[-1].buffers.items()}
        return as_results(outputs, buffers, named)

    def _read(self, step: Step, program: Executable, case: Case, incoming: Tensors) -> Reading:
        weights = {MODULE + name: x.cpu() for name, x in case.weights.items()}
        step = dataclasses.replace(step.shared(weights), sample=self._batch(case, incoming))
        program.write_state(step.initial_state())
        return next(read_steps(program, step))

    def _incoming(self, outputs: Tensors) -> Tensors:
        return {
            f"{INCOMING}{number}": self._drawn.of(key, y).float().cpu()
            for number, (key, y) in enumerate(outputs.items())
            if y.requires_grad
        }

    def _batch(self, case: Case, incoming: Tensors) -> Tensors:
        incoming = {key: case.as_incoming(x) for key, x in incoming.items()}
        if self._is_marked:  # static ones would fix the sizes of the outputs, and so those of the arguments
            mark_varied(incoming, {key: range(x.ndim) for key, x in incoming.items()})
        tensors = [case.layout(x.cpu()) if case.layout else x.cpu() for x in case.tensors.values()]
        marked = map(marked_like, tensors, self._current[0].tensors.values())
        return {**{f"{ARGUMENT}{number}": x for number, x in enumerate(marked)}, **incoming}
