"""What a device is asked to compute, and the state that it carries from one step to the next."""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Dict, Iterator, Mapping, Sequence, TypeVar

import torch
from torch import Tensor, nn

from runner.errors import InvalidInput
from runner.host import memory, shards
from runner.host.copying import copy_module
from runner.host.marks import marked_like
from runner.host.patches import Patches
from runner.protocol.optimizer import Optimizer, Schedule

Tensors = Dict[str, Tensor]
GRADIENT_NORM = "gradient_norm"  # an output of a step that clips: the norm before it does
LAYOUT = ":layout"  # the slot of a custom optimizer that holds all but its tensors. It is empty for a new one
Key = TypeVar("Key")
Value = TypeVar("Value")


class OnDemand(Mapping[Key, Value]):
    """Makes a value each time that it is asked for, so that only one at a time takes memory."""

    def __init__(self, keys: Collection[Key], make: Callable[[Key], Value]) -> None:
        self._keys, self._make = dict.fromkeys(keys), make

    def __getitem__(self, key: Key) -> Value:
        if key not in self._keys:
            raise KeyError(key)
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@dataclass(frozen=True)
class State:
    weights: Mapping[str, Tensor]  # parameters and buffers, by their names in the user's model
    slots: Mapping[str, Tensor] = field(default_factory=dict)  # the optimizer's tensors, by `slot_name`
    step: int = 0  # steps taken so far

    def copy(self, like: Step | None = None) -> State:
        """In dicts on the host. A weight that is still as in `like` takes no memory."""
        return State(memory.keep(self.weights, like.weights() if like else None), memory.keep(self.slots), self.step)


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
    sharded: bool = False  # it is for all the job's ranks together, where a device has those
    is_deterministic: bool = False  # its randomness has been removed
    device_iterations: int = 1  # updates for each call from the host
    has_code: bool = True  # false for a loaded executable, whose module holds the tensors and cannot be called
    patches: Patches = field(default_factory=Patches)  # of libraries. They must be applied while its module runs
    graph: Any = None  # an ONNX model from `device.file`. The device runs that, and not what `module` exports to
    takes_any_shape: bool = False  # given "dynamic_shapes": a batch may have other shapes than the sample
    varied_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # compile it as if these had varied before
    is_reading: bool = False  # its update is not the job's, and serves only to show the gradients

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def model(self) -> nn.Module:
        return self.module.get_submodule(self.root)

    def weights(self) -> Tensors:
        """The model's own parameters and buffers. A tied tensor appears once."""
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def buffers(self) -> Tensors:
        return dict(self.model.named_buffers())

    def first_names(self) -> dict[str, str]:
        """For each name of a parameter, the one under which it appears in `weights`."""
        firsts = {p: name for name, p in self.model.named_parameters()}
        return {name: firsts[p] for name, p in self.model.named_parameters(remove_duplicate=False)}

    def own_part(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Without those that it does not have. A replacement may have more than its original."""
        own = self.weights()
        return OnDemand([name for name in weights if name in own], weights.__getitem__)

    @property
    def is_large(self) -> bool:
        """Whether a further copy of its training state may not fit in memory."""
        return memory.is_large(self.trainable().values())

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
        return [{key: marked_like(x, batch[key]) for key, x in zip(parts, xs)} for xs in zip(*parts.values())]

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[int]:
        """Around the passes of one. Yields the number on which its random draws depend."""
        yield number

    def is_true_everywhere(self, flags: Sequence[Tensor]) -> bool:
        """Of all these, also on any other rank."""
        return bool(torch.stack(list(flags)).all())

    def one_pass(self, batch: Tensors | None = None) -> Step:
        """This step for one replica and one iteration, on `batch` or on the sample's first micro-batch."""
        sample = batch or self.split(self.sample)[0]
        return dataclasses.replace(self, sample=sample, micro_batches=1, replicas=1, sharded=False, device_iterations=1)

    def slot_names(self) -> dict[str, Tensor]:
        """Those of the optimizer's tensors, each with its parameter."""
        slots = self.optimizer.slots if self.optimizer else ()
        return {slot_name(name, slot): p for name, p in self.trainable().items() for slot in slots}

    def initial_state(self) -> State:
        weights = memory.keep(self.weights(), like=self.weights())
        if self.optimizer and self.optimizer.is_custom:
            return State(weights, {LAYOUT: torch.empty(0, dtype=torch.uint8)})
        return State(weights, {name: memory.zeros_like(p) for name, p in self.slot_names().items()})

    def copy(self) -> Step:
        """This step on a module of its own, in training or evaluation mode to suit."""
        return self._with_parameters(lambda p: p.detach().clone())

    def shared(self, weights: Mapping[str, Tensor] | None = None, *, take: bool = False) -> Step:
        """As `copy`, but a parameter takes no memory until it is written to. `weights` replace those of their names.

        It is for the job's own step. A device must use `copy`, since a later write would move its tensors.
        With `take`, the module gets `weights` themselves, and the caller can no longer rely on their values.
        """
        weights, names = weights or {}, {id(p): name for name, p in self.model.named_parameters()}
        taken = set()

        def value_of(p: nn.Parameter) -> Tensor:
            value = weights.get(name := names.get(id(p), ""))
            if value is None or (value.dtype, value.device, value.stride()) != (p.dtype, p.device, p.stride()):
                return memory.share(p)
            taken.add(name)
            return value if take else memory.share(value)

        step = self._with_parameters(value_of)
        assign(step.weights(), OnDemand([name for name in weights if name not in taken], weights.__getitem__))
        return step

    def _with_parameters(self, value_of: Callable[[nn.Parameter], Tensor]) -> Step:
        if memory.is_large(self.module.parameters()):
            memory.collect()  # the copies that are no longer used
        module = copy_module(self.module, value_of)
        module.train(self.training)
        for encoder in module.modules():
            # Eager inference would drop the padding and return zeros there, which no program of static shapes does.
            if isinstance(encoder, nn.TransformerEncoder):
                encoder.enable_nested_tensor = encoder.use_nested_tensor = False
        return dataclasses.replace(self, module=module)


def lacks_optimizer_state(state: State, step: Step) -> bool:
    """Whether the optimizer has a state that the device left out of `state`. It then cannot be set either."""
    return bool(step.optimizer and step.optimizer.slots and not state.slots)


def for_saving(live: State, step: Step) -> State:
    """On the host, without a copy of what lies there already. What the device cannot read back is as it started."""
    if step.is_large:
        memory.collect()  # what the checks have left, before the file takes as much again
    weights = {name: live.weights.get(name, x).detach().cpu().contiguous() for name, x in step.weights().items()}
    weights.update(snapshot({name: weights[name] for name in step.buffers()}))  # two may be views of one tensor
    return State(weights, {name: x.cpu().contiguous() for name, x in live.slots.items()}, live.step)


def joined(batches: Sequence[Tensors]) -> Tensors:
    """The reverse of `Step.split`."""
    return {key: torch.cat([each[key] for each in batches]) if x.ndim else x for key, x in batches[0].items()}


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
    return {key: marked_like(tensor.detach(), tensor) for key, tensor in batch.items()}


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the host."""
    return {name: memory.host_copy(x) for name, x in tensors.items()}


def assign(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Copy `values` into the tensors of the same names."""
    with torch.no_grad():
        for name, value in values.items():
            # A buffer that is an expanded view cannot be written, but then it never changes either.
            # Nor is a weight written to without need, which may be sharing its memory.
            target, part = shards.parts_of(targets[name], value)
            if not memory.same(target, part):
                target.copy_(part)
