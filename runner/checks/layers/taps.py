"""One eager pass that finds a step's taps, what each is computed from, and which modules read it."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Dict, Iterable, Union

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

from runner.checks.choices import Choice
from runner.checks.layers.hooks import BoundaryHooks, TapId
from runner.devices.pytorch.executable import backward_nodes
from runner.reference import Reference
from runner.step import Step, Tensors

Key = Union[TapId, str]  # a tap, or a weight by its name


@dataclass
class Node:
    """A tap or a weight. Paths are those of modules in the step's."""

    writer: str  # the path of the module whose own code computes it, or that owns it
    shape: torch.Size
    dtype: torch.dtype
    has_gradient: bool
    parents: set[Key] = field(default_factory=set)  # the nearest nodes that it is computed from
    children: set[Key] = field(default_factory=set)
    readers: set[tuple[str, int]] = field(default_factory=set)  # the calls whose own code uses it
    crossings: list[TapId] = field(default_factory=list)  # where it later enters or leaves modules unchanged
    inside: set[Key] = field(default_factory=set)  # the taps between it and its parents, which a cut has left out

    @property
    def reader(self) -> str:
        """The smallest module around all its uses."""
        return module_around(path for path, _ in self.readers) if self.readers else self.writer

    @property
    def branches(self) -> list[TapId]:
        """Where several modules read it, each one's share of the gradient is tapped too, to tell them apart."""
        if not self.has_gradient or len(self.readers) < 2:
            return []
        entries = [each for each in self.crossings if each.side == "input"]
        return [each for each in entries if (each.path, each.call) in self.readers and each.path != self.reader]


Nodes = Dict[Key, Node]


def module_around(paths: Iterable[str]) -> str:
    return posixpath.commonpath([path.replace(".", "/") for path in paths]).replace("/", ".")


def find_taps(reference: Reference, only: Collection[TapId] | None = None) -> Nodes:
    """Returns the weights, and then the taps in the order of the forward pass."""
    hooks = _TapFinder(step := reference.copy(), only)
    outputs = reference.call(step, mode=_Watch(hooks.note_operator))
    if step.training:  # a device may refuse a parameter that gets no gradient
        behind_loss = backward_nodes(outputs["loss"])
        for tap, function in hooks.functions.items():
            hooks.nodes[tap].has_gradient &= function in behind_loss
    for name, buffer in step.model.named_buffers():
        if name in hooks.nodes:
            hooks.nodes[name].parents = hooks.sources_of([buffer]) - {name}
    return hooks.nodes


class _TapFinder(BoundaryHooks):
    """Follows storages and not tensors, so that it sees writes through views."""

    def __init__(self, step: Step, only: Collection[TapId] | None) -> None:
        super().__init__(step.module, only, alone=True)
        self._only = only
        self.nodes: Nodes = {}
        self.functions: dict[TapId, Any] = {}  # each tap's node in autograd's graph
        self._unchanged: Any = WeakIdKeyDictionary()  # by tensor: its key, and its version then
        self._homes: dict[StorageWeakRef, Key] = {}
        self._sources: dict[StorageWeakRef, set[Key]] = {}
        self._copying, self._training = False, step.training
        for name, x in step.weights().items():
            owner = f"{step.root}.{name}".strip(".").rpartition(".")[0]
            self._add(name, Node(owner, x.shape, x.dtype, step.training and x.requires_grad), x)

    def begin(self, batch: Tensors) -> None:
        for x in batch.values():
            self._unchanged[x] = (None, x._version)

    def cross(self, tap: TapId, x: Tensor) -> Tensor:
        if self._only is not None and tap not in self._only:
            return x
        key, version = self._unchanged.get(x, (None, None))
        if version == x._version and isinstance(key, TapId):
            self.nodes[key].crossings.append(tap)
        if version == x._version or not x.numel():
            return x
        has_gradient = self._training and x.requires_grad  # a view of a parameter requires one in inference too
        node = Node(self.running[-1][0], x.shape, x.dtype, has_gradient, self.sources_of([x]))
        return self._tap(tap, node, x)

    def choose(self, tap: TapId, choice: Choice) -> Tensor:
        indices = choice.indices
        if self._only is not None and tap not in self._only:
            return indices
        node = Node(self.running[-1][0], indices.shape, indices.dtype, False, self.sources_of([choice.scores]))
        return self._tap(tap, node, indices)

    def _tap(self, tap: TapId, node: Node, x: Tensor) -> Tensor:
        for parent in node.parents:
            self.nodes[parent].children.add(tap)
        self._copying = True
        copy, self._copying = x.clone(), False
        self._add(tap, node, copy)
        self.functions[tap] = copy.grad_fn
        return copy

    def note_operator(self, operands: list[Tensor], results: list[Tensor]) -> None:
        if self._copying or not self.running:
            return
        for home in filter(None, (self._homes.get(_storage(x)) for x in operands)):
            self.nodes[home].readers.add(self.running[-1])
        sources = self.sources_of(operands)
        for x in results:
            self._sources[_storage(x)] = sources

    def sources_of(self, tensors: list[Tensor]) -> set[Key]:
        return set().union(*(self._sources.get(_storage(x), ()) for x in tensors))

    def _add(self, key: Key, node: Node, x: Tensor) -> None:
        self.nodes[key], self._unchanged[x] = node, (key, x._version)
        self._homes[_storage(x)], self._sources[_storage(x)] = key, {key}


class _Watch(TorchDispatchMode):
    def __init__(self, note: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(_tensors((args, kwargs)), _tensors(result))
        return result


def _tensors(structure: Any) -> list[Tensor]:
    return [x for x in tree_flatten(structure)[0] if isinstance(x, Tensor) and x.layout == torch.strided]


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())
