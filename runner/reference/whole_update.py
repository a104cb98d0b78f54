"""One update of all parameters by the job's torch optimizer, from a given state and given gradients."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, ContextManager, Mapping

import torch
from torch import Tensor, nn

from runner.devices.pytorch import places
from runner.devices.pytorch.optimizers import TorchOptimizer, call_factory, make_optimizer
from runner.errors import InvalidInput, listing, raising
from runner.measuring import same_bits
from runner.reference.arithmetic import computing
from runner.step import State, Step, Tensors

TRIAL_STEPS = 3


def updated(
    step: Step,
    place: torch.device,
    before: State,
    gradients: Mapping[str, Tensor],
    rate: float,
    arithmetic: ContextManager[Any] | None = None,
) -> State:
    """Changes none of its arguments. The result lies in `place`."""
    own, optimizer = _restored(step, place, before)
    with computing(own, place, arithmetic):
        return _update(own, optimizer, place, gradients, rate, before.step)


def require_restorable(step: Step, place: torch.device) -> None:
    """Checks and checkpoints rest on this: a new optimizer that is given the state goes on as the old one would."""
    if not (step.optimizer and step.optimizer.is_custom):
        return
    advice = "It gets no closure. If it needs another device, name that in reference.device"
    with raising(InvalidInput, f"the optimizer fails in eager PyTorch on {place}", advice=advice):
        own, optimizer = _restored(step, place, step.initial_state())
        state = State(step.weights(), optimizer.read()).copy(like=step)
        for number in range(TRIAL_STEPS):
            gradients = seeded_gradients(step.trainable(), number, 0.01)
            with computing(own, place):
                unbroken = _update(own, optimizer, place, gradients, 1.0, number).copy()
            resumed = updated(step, place, state, gradients, 1.0)
            if wrong := [name for name, x in resumed.weights.items() if not same_bits(x.cpu(), unbroken.weights[name])]:
                raise InvalidInput(
                    f"the optimizer keeps state that cannot be restored, so it updates {listing(wrong, shown=2)} "
                    "in another way when it is resumed. Keep tensors, numbers and containers of them in its attributes"
                )
            state = unbroken


def seeded_gradients(parameters: Mapping[str, Tensor], seed: int, size: float) -> Tensors:
    """Each matrix has full rank. In one of low rank, an orthogonalizing optimizer would mostly amplify rounding."""
    generator = torch.Generator().manual_seed(seed)
    return {name: (size * torch.randn(p.shape, generator=generator)).to(p.dtype) for name, p in parameters.items()}


def with_groups_of(step: Step, model: nn.Module) -> Step:
    """A custom optimizer's function gets `model`, with the step's parameters of the same names.

    It may choose groups by the classes of modules, which a transform replaces.
    """
    if not (step.optimizer and step.optimizer.is_custom):
        return step
    spec = step.optimizer

    def factory(own: nn.Module) -> Any:
        parameters = dict(own.named_parameters())
        return call_factory(
            spec, copy.deepcopy(model, {id(p): parameters[name] for name, p in model.named_parameters()})
        )

    return dataclasses.replace(step, optimizer=dataclasses.replace(spec, factory=factory, args=None))


def _restored(step: Step, place: torch.device, state: State) -> tuple[Step, TorchOptimizer]:
    own = step.shared(state.weights)
    places.move(own.module, place)
    optimizer = make_optimizer(own)
    optimizer.write(state.slots, state.step)
    return own, optimizer


def _update(
    own: Step, optimizer: TorchOptimizer, place: torch.device, gradients: Mapping[str, Tensor], rate: float, number: int
) -> State:
    if place != places.HOST:
        places.seed(place, hash((own.seed, number)) % 2**32)
    optimizer.set_gradients(gradients)
    optimizer.update(rate, number)
    optimizer.zero_grad()
    places.flush(place)
    return State({name: p.detach() for name, p in own.trainable().items()}, optimizer.read(), number + 1)
