"""What a device is asked to compute, and the state that it carries from one step to the next."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Dict, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.errors import InvalidInput
from runner.host.copying import copy_module
from runner.host.memory import host_copy, page_out, spill
from runner.protocol.optimizer import Optimizer, Schedule

Tensors = Dict[str, Tensor]
GRADIENT_NORM = "gradient_norm"  # an output of a step that clips: the norm before it does


@dataclass(frozen=True)
class State:
    weights: Tensors  # parameters and buffers, by their names in the user's model
    slots: Tensors = field(default_factory=dict)  # the optimizer's tensors, by `slot_name`
    step: int = 0  # steps taken so far


def slot_name(parameter: str, slot: str) -> str:
    return f"{parameter}:{slot}"


@dataclass(frozen=True)
class Step:
    """One forward pass and, given an optimizer, the backward pass and the update. Shapes are the sample's."""

    module: nn.Module  # takes the sample's keys as keywords; returns named tensors, with `loss` when training
    sample: Tensors
    optimizer: Optimizer | None = None
    schedule: Schedule = field(default_factory=lambda: Schedule(0.0))
    seed: int = 0
    root: str = ""  # where the user's model sits inside `module`
    micro_batches: int = 1  # equal parts of each batch, whose gradients are averaged into one update
    replicas: int = 1  # the micro-batches are divided among them. The first one's buffers are kept
    device_iterations: int = 1  # updates for each call from the host
    has_code: bool = True  # false for a loaded executable, whose module holds the tensors and cannot be called

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def model(self) -> nn.Module:
        return self.module.get_submodule(self.root)

    def weights(self) -> Tensors:
        """The model's own parameters and buffers. A tied tensor appears once."""
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def trainable(self) -> Tensors:
        if not self.training:
            return {}
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The trainable parameters by weight decay, in the form that torch.optim takes."""
        assert self.optimizer
        by_decay: dict[float, list[Tensor]] = {}
        for parameter in self.trainable().values():
            by_decay.setdefault(self.optimizer.decay(parameter.ndim), []).append(parameter)
        return [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]

    def clip_gradients(self) -> Tensors:
        """Returns what this adds to the step's outputs."""
        if not self.optimizer or self.optimizer.max_grad_norm is None:
            return {}
        return {GRADIENT_NORM: nn.utils.clip_grad_norm_(self.module.parameters(), self.optimizer.max_grad_norm)}

    def split(self, batch: Tensors) -> list[Tensors]:
        if self.micro_batches == 1:
            return [batch]
        parts = {key: x.chunk(self.micro_batches) if x.ndim else [x] * self.micro_batches for key, x in batch.items()}
        return [dict(zip(parts, tensors)) for tensors in zip(*parts.values())]

    def one_pass(self, batch: Tensors | None = None) -> Step:
        """This step for one replica and one iteration, on `batch` or on the sample's first micro-batch."""
        sample = batch or self.split(self.sample)[0]
        return dataclasses.replace(self, sample=sample, micro_batches=1, replicas=1, device_iterations=1)

    def initial_state(self) -> State:
        slots = self.optimizer.slots if self.optimizer else ()
        zeros = ((slot_name(name, slot), torch.zeros_like(p)) for name, p in self.trainable().items() for slot in slots)
        return State(spill(self.weights().items(), copy=True), spill(zeros))

    def copy(self) -> Step:
        """This step on a module of its own, in training or evaluation mode to suit."""
        module = copy_module(self.module)
        module.train(self.training)
        for encoder in module.modules():
            # Eager inference would drop the padding and return zeros there, which no program of static shapes does.
            if isinstance(encoder, nn.TransformerEncoder):
                encoder.enable_nested_tensor = encoder.use_nested_tensor = False
        page_out()
        return dataclasses.replace(self, module=module)


def lacks_optimizer_state(state: State, step: Step) -> bool:
    """Whether the optimizer has a state that the device left out of `state`. It then cannot be set either."""
    return bool(step.optimizer and step.optimizer.slots and not state.slots)


def with_unread_weights(state: State, step: Step) -> State:
    """The tensors that the device cannot read back get their initial values."""
    unread = {name: x for name, x in step.weights().items() if name not in state.weights}
    return dataclasses.replace(state, weights={**state.weights, **snapshot(unread)})


def merged(outputs: Sequence[Tensors]) -> Tensors:
    """Combine the outputs of micro-batches: the loss and other scalars are averaged, and rows are concatenated."""
    if len(outputs) == 1:
        return outputs[0]
    parts = {key: [each[key] for each in outputs] for key in outputs[0]}
    return {
        key: torch.cat(xs) if xs[0].ndim and key != "loss" else torch.stack(xs).float().mean(0)
        for key, xs in parts.items()
    }


def signature(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The type and shape of each, as people read them."""
    return {name: f"{str(x.dtype).rpartition('.')[2]}{list(x.shape)}" for name, x in tensors.items()}


def tensors_only(batch: Mapping[str, Any], name: str) -> Tensors:
    """A user's batch, detached. `name` says whose it is."""
    for key, value in batch.items():
        if not isinstance(value, Tensor):
            raise InvalidInput(
                f"{name} may hold only tensors, but its {key!r} is of type {type(value).__name__}. "
                "Stack a list into one tensor or give each item a key, and keep other values in the module"
            )
    return {key: tensor.detach() for key, tensor in batch.items()}


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the host."""
    return {name: host_copy(x) for name, x in tensors.items()}


def assign(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the tensors of the same names."""
    with torch.no_grad():
        for name, value in values.items():
            # A buffer that is an expanded view cannot be written, but then it never changes either.
            if not torch.equal(targets[name].cpu(), value):
                targets[name].copy_(value)
            page_out()
