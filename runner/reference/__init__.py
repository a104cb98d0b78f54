"""The reference: a step in eager PyTorch, in some place. Every device is compared with it.

It is a value. No call changes it, and each pass runs on a copy of the module that shares its weights.
"""

from __future__ import annotations

import dataclasses
import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Collection, ContextManager, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from runner.devices.deterministic import generator_states, remove_randomness, without_randomness
from runner.devices.effects import follow_effects
from runner.devices.pytorch import places
from runner.devices.pytorch.executable import backward_nodes, runs_python
from runner.errors import DeviceUnavailable, InvalidInput, JobError, describe, raising
from runner.host.layouts import WITHOUT_ADDRESSES, copy_together
from runner.measuring import measure
from runner.reference.arithmetic import RoundedExecutable, computing
from runner.reference.kinks import JumpFinder, KinkFinder
from runner.reference.rounding import Rounding
from runner.reference.update import state_after
from runner.step import OnDemand, State, Step, Tensors, assign, merged, snapshot

DRIFT = 1e-6  # a relative change of an output that the order of sums does not explain


@dataclass(frozen=True)
class ReferenceState(State):
    """A tensor that it leaves out has its initial value."""

    module: nn.Module | None = None  # as the last step left it, with any counter or cache that it keeps in Python
    is_spare: bool = False  # the model may write to these weights, so they need no copy

    def following(self, read: State) -> ReferenceState:
        """With a device's tensors. What the device cannot read back, the reference carries on by itself."""
        own = self.without(read)
        return ReferenceState({**read.weights, **own.weights}, {**read.slots, **own.slots}, read.step, self.module)

    def without(self, read: State) -> ReferenceState:
        """Only the tensors that `read` lacks."""
        weights = {name: self.weights[name] for name in self.weights if name not in read.weights}
        slots = {name: self.slots[name] for name in self.slots if name not in read.slots}
        return ReferenceState(weights, slots, self.step, self.module)


class Taken(NamedTuple):
    """One step. The tensors lie in the reference's place."""

    outputs: Tensors
    state: ReferenceState


class Traits(NamedTuple):
    """What calling the model on the sample shows."""

    outputs: Tensors  # on the host, with its randomness off
    is_random: bool
    stays_random: bool  # even with its randomness switched off
    changes_buffers: bool
    drifts: bool  # a second call with the same tensors gives other outputs, so it keeps state in Python
    touched: list[str]  # the arguments that it writes to, or that share memory with an output
    sample: Tensors  # a copy of the step's, which no device has been given
    has_own_backward: bool  # a part of its backward pass may be written by hand


@dataclass(frozen=True)
class Reference:
    step: Step
    place: torch.device = places.HOST
    autocast: torch.dtype | None = None  # for `call` alone, where the step is a replacement that needs it

    def run(
        self,
        state: ReferenceState,
        batch: Tensors,
        rate: float = 0.0,
        rounding: Rounding | None = None,
        wanted: Collection[str] | None = None,
    ) -> Taken:
        """One step from `state`, with randomness off. A parameter that is not `wanted` may be left as it is."""
        if rounding and self.for_modes is not self:
            on_host = State(state.weights, state.slots, state.step).copy()
            return self.for_modes.run(ReferenceState({}).following(on_host), batch, rate, rounding, wanted)
        own = dataclasses.replace(self._placed, module=state.module or self._placed.module)
        weights = OnDemand(own.own_part(state.weights), lambda name: state.weights[name].to(self.place))
        own = own.shared(weights, take=state.is_spare)
        if self.is_random and not state.module:
            remove_randomness(own.module)
        executable = RoundedExecutable(own, self.place, rounding, wanted)
        executable.step_number = state.step
        outputs = executable.passes(batch)
        after = state_after(own, state, rate)
        return Taken(outputs, ReferenceState(after.weights, after.slots, after.step, own.module))

    def executable(self, rounding: Rounding | None = None, *, randomness: bool = False) -> RoundedExecutable:
        """For many steps in a row. It keeps its state as a device does."""
        if rounding and self.for_modes is not self:
            return self.for_modes.executable(rounding, randomness=randomness)
        own = without_randomness(self._placed) if self.is_random and not randomness else self.copy()
        return RoundedExecutable(own, self.place, rounding)

    def copy(self) -> Step:
        """For `call`. The caller may add hooks to it, or change it in other ways."""
        return self._placed.shared()

    def call(self, own: Step, batch: Tensors | None = None, mode: ContextManager[Any] | None = None) -> Tensors:
        """The forward pass of a `copy` on `batch` or on its sample, within `mode`."""
        inputs = copy_together(own.sample if batch is None else batch, self.place)
        autocast = places.autocast(self.place, self.autocast)
        with computing(own, self.place), autocast, torch.set_grad_enabled(own.training), mode or nullcontext():
            return own.module(**inputs)

    def validate(self, own: Step) -> Tensors:
        """The outputs of a `copy` on the whole sample. A model's own fault shows here, so no device is blamed."""
        return merged([self._checked_outputs(own, part) for part in own.split(own.sample)])

    @functools.cached_property
    def traits(self) -> Traits:
        calls = follow_effects((used := self.copy()).module)
        found: list[bool] = []
        used.module.register_forward_hook(lambda _, __, outputs: found.append(_has_own_backward(outputs)))
        outputs, is_random = self._outputs_and_draws(used)
        touched = sorted({key for effects in calls for key in effects.touched()})
        stays_random = False
        if is_random:
            outputs, stays_random = self._outputs_and_draws(used := without_randomness(self._placed))
        buffers = used.buffers()
        changes_buffers = any(not x.equal(buffers.get(name, x)) for name, x in self._placed.buffers().items())
        drifts = not stays_random and self._drifts(used, outputs)
        sample = copy_together(self.step.sample, places.HOST)
        return Traits(outputs, is_random, stays_random, changes_buffers, drifts, touched, sample, any(found))

    @functools.cached_property
    def has_kinks(self) -> bool:
        return self._finds(KinkFinder())

    @functools.cached_property
    def has_jumps(self) -> bool:
        return self._finds(JumpFinder())

    @property
    def for_modes(self) -> Reference:
        """For a pass under a dispatch mode, such as a rounding. Where tensors have no storage, those do not work."""
        return self._on_host if self.place.type in WITHOUT_ADDRESSES else self

    @functools.cached_property
    def _on_host(self) -> Reference:
        return Reference(self.step)

    @property
    def is_random(self) -> bool:
        return self.traits.is_random

    @property
    def stays_random(self) -> bool:
        return self.traits.stays_random

    @functools.cached_property
    def _placed(self) -> Step:
        if self.place == places.HOST:
            return self.step
        step = self.step.shared()
        places.move(step.module, self.place)
        return step

    def _finds(self, finder: KinkFinder | JumpFinder) -> bool:
        own = without_randomness(self.for_modes._placed) if self.is_random else self.for_modes.copy()
        self.for_modes.call(own, own.split(own.sample)[0], finder)
        return finder.found

    def _outputs_and_draws(self, own: Step) -> tuple[Tensors, bool]:
        before = generator_states(self.place)
        return self.validate(own), generator_states(self.place) != before

    def _drifts(self, used: Step, first: Mapping[str, Tensor]) -> bool:
        weights, initial = used.weights(), self._placed.weights()
        if any(name not in weights or weights[name].shape != x.shape for name, x in initial.items()):
            return False  # the device will say that a buffer changes its shape
        assign(weights, initial)
        second = self.validate(used)
        return any(key not in second or measure(second[key], x).error > DRIFT for key, x in first.items())

    def _checked_outputs(self, own: Step, batch: Tensors) -> Tensors:
        try:
            outputs = self.call(own, batch)
        except JobError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in batch.items())
            where = "" if self.place == places.HOST else f" on {self.place}"
            message = f"the model fails in eager PyTorch{where} on a batch of {shapes}: {describe(error)}"
            raise InvalidInput(message) from error
        _require_outputs(outputs, training=own.training)
        return snapshot(outputs)


def find_place(name: str) -> torch.device:
    """The place that `reference.device` names."""
    kind, _, index = name.partition(":")
    if index and not index.isdecimal():
        raise InvalidInput(f"reference.device={name} is not a torch device, such as cpu, cuda or cuda:1")
    try:
        place = places.find(kind, int(index) if index else None, key="reference.device")
    except DeviceUnavailable as error:
        raise DeviceUnavailable(f"reference.device={name}: {error}") from error
    with raising(InvalidInput, f"reference.device={name} cannot hold the float64 that the checks need"):
        torch.ones(1, dtype=torch.float64).to(place).cpu()
    return place


def _has_own_backward(outputs: Any) -> bool:
    loss = outputs.get("loss") if isinstance(outputs, dict) else None
    if not isinstance(loss, Tensor):
        return False
    return runs_python(loss) or any("CppNode" in node.name() for node in backward_nodes(loss))


def _require_outputs(outputs: Any, *, training: bool) -> None:
    if not (isinstance(outputs, dict) and outputs):
        found = "an empty one" if isinstance(outputs, dict) else f"a {type(outputs).__name__}"
        raise InvalidInput(f"the model must return a dict of tensors, but returns {found}")
    for key, value in outputs.items():
        if not isinstance(value, Tensor):
            raise InvalidInput(f"the model must return a dict of tensors, but its {key!r} is a {type(value).__name__}")
    if training and not ("loss" in outputs and outputs["loss"].numel() == 1):
        raise InvalidInput(f"to be trained, the model must return one number named loss; it returns {list(outputs)}")
    if training and not outputs["loss"].requires_grad:
        raise InvalidInput("the model's loss depends on no trainable parameter")
