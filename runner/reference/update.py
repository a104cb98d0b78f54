"""The update by torch's own optimizer, for one parameter at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from runner.devices.pytorch import places
from runner.devices.pytorch.optimizers import torch_optimizer
from runner.protocol.optimizer import GRADIENT, Optimizer
from runner.step import OnDemand, State, Step, Tensors, slot_name


class Updated(NamedTuple):
    weight: Tensor
    slots: Tensors  # by torch.optim's names


def update(spec: Optimizer, weight: Tensor, gradient: Tensor | None, slots: Tensors, rate: float, step: int) -> Updated:
    """Changes none of its arguments. A slot that is left out is zero, and `step` steps have been taken before."""
    weight = weight.detach().clone()
    own = {slot: torch.zeros_like(weight) for slot in spec.slots if slot not in slots}
    own.update({slot: torch.empty_like(weight).copy_(slots[slot]) for slot in spec.slots if slot in slots})
    optimizer = torch_optimizer(spec, [{"params": [weight], "lr": rate, "weight_decay": spec.decay(weight.ndim)}])
    optimizer.state[weight].update(own, step=torch.tensor(float(step)))
    weight.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    places.flush(weight.device)
    return Updated(weight, own)


def state_after(step: Step, before: State, rate: float) -> State:
    """Takes the gradients out of `step`. A parameter is updated each time that it or a slot of it is asked for.

    So the new state takes the memory of the gradients alone. Ask for a parameter and its slots together.
    A custom optimizer makes no update here. The new state has the gradients as its slots.
    """
    spec, weights = step.optimizer, {name: x.detach() for name, x in step.weights().items()}
    if spec is None:
        return State(weights, step=before.step + 1)
    gradients = {name: p.grad for name, p in step.trainable().items()}
    step.module.zero_grad(set_to_none=True)
    if spec.is_custom:
        found = {slot_name(name, GRADIENT): x for name, x in gradients.items() if x is not None}
        return State(weights, found, before.step + 1)
    owners = {slot_name(name, slot): (name, slot) for name in gradients for slot in spec.slots}

    @functools.lru_cache(1)
    def updated(name: str) -> Updated:
        names = {slot: slot_name(name, slot) for slot in spec.slots}
        slots = {slot: before.slots[key] for slot, key in names.items() if key in before.slots}
        return update(spec, weights[name], gradients[name], slots, rate, before.step)

    def weight(name: str) -> Tensor:
        return updated(name).weight if name in gradients else weights[name]

    def slot(key: str) -> Tensor:
        name, slot = owners[key]
        return updated(name).slots[slot]

    return State(OnDemand(weights, weight), OnDemand(owners, slot), before.step + 1)
