"""What there is to compare after a step: its outputs, the change of each weight, and the optimizer's state."""

from __future__ import annotations

import functools
from collections import ChainMap
from contextlib import contextmanager, nullcontext
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from runner.checks.judging import Observed, Resolution, Slack, Subject
from runner.devices.base import Executable
from runner.measuring import ratio
from runner.protocol.optimizer import GRADIENT
from runner.step import GRADIENT_NORM, State, Step, Tensors, slot_name, snapshot

# For the steps of a check. The job's own rate may be too small to move a float32 weight, or zero.
RATES = {"sgd": 1e-2, "adamw": 1e-3, "custom": 1.0}  # a custom optimizer keeps its own
MISSING = torch.empty(0, 0, 0, 0, 0, 0)  # its shape matches none, so that it fails


class StepView:
    """`expected` is where the step should lead from `before`. Each tensor is moved to `place` when it is needed.

    A custom optimizer may hide a gradient's scale and amplify its noise. So there the gradients, which the states must
    have as slots, stand in for the parameters' changes and the optimizer's state.
    """

    def __init__(self, step: Step, before: State, expected: State, place: torch.device) -> None:
        self._spec, self._before, self._expected, self._place = step.optimizer, before, expected, place
        self._parameters = dict(step.model.named_parameters()).keys()
        self._by_gradient = step.trainable() if step.optimizer and step.optimizer.is_custom else {}
        self._last: tuple[str, Tensor | None] = ("", None)  # of `_gradient_size`

    def observe(self, outputs: Tensors, state: State) -> Observed:
        """A parameter's slots follow it, since the reference computes them together."""
        observed: Observed = {}
        for key, tensor in outputs.items():
            observed[Subject("slot" if key == GRADIENT_NORM else "output", key)] = tensor.to(self._place).detach
        for name in self._expected.weights:
            if name in self._by_gradient:
                observed[Subject("gradient", name)] = functools.partial(self._gradient, name, state.slots)
            elif name in state.weights:
                subject = Subject("change" if name in self._parameters else "buffer", name)
                observed[subject] = functools.partial(self._change, name, state.weights)
            for key in (slot_name(name, slot) for slot in (self._spec.slots if self._spec else ())):
                if key in state.slots:
                    observed[Subject("slot", key)] = functools.partial(comparable_slot, state.slots, key, self._place)
        return observed

    def resolution(self, subject: Subject) -> Slack:
        if subject.kind not in ("change", "buffer"):
            return Slack()
        weight, size = (
            magnitude(subject.name, self._expected.weights).to(self._place),
            self._gradient_size(subject.name),
        )
        return Slack(Resolution.of(weight if size is None else weight * size))

    def resolution_and_momentum(self, subject: Subject) -> Slack:
        """With the share of the parameter's momentum, and so of its change, that comes from this step's gradient."""
        spec, slack = self._spec, self.resolution(subject)
        if not (spec and spec.slots and self._before.step and subject.kind in ("change", "slot")):
            return slack
        if (key := slot_name(parameter_of(subject), spec.slots[0])) not in self._before.slots:
            return slack
        decay, momentum = spec.momentum if spec.name == "sgd" else spec.beta1, self._expected.slots[key]
        new = momentum.sub(self._before.slots[key].to(self._place), alpha=decay)
        return slack._replace(new_share=min(ratio(float(new.norm()), float(momentum.norm())), 1.0))

    def _change(self, name: str, weights: Mapping[str, Tensor]) -> Tensor:
        after, before = (_number(each[name].to(self._place)) for each in (weights, self._before.weights))
        size = self._gradient_size(name)
        return after - before if size is None else (after - before).mul_(size)

    def _gradient(self, name: str, slots: Mapping[str, Tensor]) -> Tensor:
        gradient = slots.get(slot_name(name, GRADIENT))
        return (torch.zeros_like(self._by_gradient[name]) if gradient is None else gradient).to(self._place)

    def _gradient_size(self, name: str) -> Tensor | None:
        """Adam moves a weight as far for a gradient that is only noise, so a change counts by its gradient's size."""
        if self._last[0] != name:
            moment = self._expected.slots.get(slot_name(name, "exp_avg_sq"))
            self._last = name, moment.to(self._place).sqrt() if moment is not None and moment.any() else None
        return self._last[1]


@contextmanager
def recording_gradients(program: Executable, step: Step) -> Iterator[Tensors]:
    """Yields a dict, which gets those of the block's last step. It stays empty unless the optimizer is custom."""
    gradients: Tensors = {}
    is_custom = step.optimizer and step.optimizer.is_custom
    with program.showing_gradients(lambda own: gradients.update(snapshot(own))) if is_custom else nullcontext():
        yield gradients


def with_gradients(state: State, gradients: Tensors) -> State:
    parts: list[Any] = [{slot_name(name, GRADIENT): x for name, x in gradients.items()}, state.slots]
    return State(state.weights, ChainMap(*parts), state.step) if gradients else state


def update_subject(name: str) -> Subject:
    """For a parameter's change, or for a slot."""
    parameter, is_slot, _ = name.partition(":")
    phrase = f"optimizer state {name}" if is_slot else f"the change of {name}"
    return Subject("update", phrase, parameter.rpartition(".")[0], "update")


def magnitude(name: str, weights: Mapping[str, Tensor]) -> Tensor:
    """What limits a weight's precision. A running mean may be next to zero, and yet a sum of large terms."""
    variance = name.replace("running_mean", "running_var")
    if variance == name or variance not in weights or weights[variance].shape != weights[name].shape:
        return weights[name]
    return weights[name].abs() + weights[variance].sqrt()


def comparable_slot(slots: Mapping[str, Tensor], key: str, place: torch.device) -> Tensor:
    """The root of Adam's second moment, so that its error is on the gradient's scale."""
    slot = slots[key].to(place)
    return slot.sqrt() if key.endswith("_sq") else slot


def parameter_of(subject: Subject) -> str:
    return subject.name.rpartition(":")[0] if subject.kind == "slot" else subject.name


def with_missing(outputs: Tensors, required: Iterable[str]) -> Tensors:
    return {**dict.fromkeys(required, MISSING), **outputs}


def _number(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.long()
