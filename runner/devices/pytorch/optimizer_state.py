"""The whole state of any torch optimizer as named tensors, which a checkpoint can hold without a pickle.

`state_dict` would not do. It leaves out an optimizer's own attributes, and loading it casts tensors to their
parameter's type and replaces them, after which torch.compile starts again.

Each value within the optimizers is a node with a path, such as `head.weight:exp_avg` or `:0.param_groups.1.lr`. A
tensor is the slot of that name. The slot LAYOUT has the other nodes as JSON, but only those that have changed since
the optimizers were made. So a resumed run follows new settings.
"""

from __future__ import annotations

import functools
import json
import random
import sys
from collections import deque
from types import SimpleNamespace
from typing import Any, Dict, Iterable, List, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import InvalidInput, raising
from runner.host.shards import parts_of
from runner.step import LAYOUT, State, Tensors, slot_name

Node = List[Any]  # its kind, and what that kind needs
Nodes = Dict[str, Node]
ROOT = slot_name("", "")
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
PLACE_KEYS = ("capturable",)  # torch.compile sets it on a GPU, and the reference may run elsewhere
_ABSENT = object()


class OptimizerState:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], weights: Mapping[str, Tensor]) -> None:
        """The optimizers must be new. `weights` are the model's, which they refer to and do not own."""
        self._optimizers, self._weights = list(optimizers), weights
        self._classes = [type(each).__name__ for each in optimizers]
        self._packages = {_package(type(each)) for each in optimizers} - {"torch"}
        self._first_nodes = self._flattened().nodes
        self.keep_as_new()

    def keep_as_new(self) -> None:
        """From now on, an empty LAYOUT stands for the present state."""
        self._new = State({}, self.read()).copy().slots

    def read(self) -> Tensors:
        """The optimizers' own tensors, where they lie."""
        now = self._flattened()
        changed = {path: node for path, node in now.nodes.items() if node != self._first_nodes.get(path)}
        before = {path: self._first_nodes[path] for path in changed if path in self._first_nodes}
        text = json.dumps({"classes": self._classes, "nodes": changed, "before": before})
        return {**now.tensors, LAYOUT: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def write(self, slots: Mapping[str, Tensor]) -> None:
        """Replaces the whole state. An empty LAYOUT stands for that of new optimizers."""
        with raising(InvalidInput, "the stored state does not fit this optimizer"):
            slots = slots if slots[LAYOUT].numel() else self._new
            layout = _layout(slots)
            if layout["classes"] != self._classes:
                stored, own = " and ".join(layout["classes"]), " and ".join(self._classes)
                raise InvalidInput(f"the stored state is of {stored}, and this job's optimizer is {own}")
            nodes = {**self._first_nodes, **layout["nodes"]}
            groups = [group for each in self._optimizers for group in each.param_groups]
            counts_on_host = not any(group.get("fused") or group.get("capturable") for group in groups)
            _Restorer(nodes, slots, self._weights, self._packages, counts_on_host).restored(ROOT, self._optimizers)

    def _flattened(self) -> _Flattener:
        flattener = _Flattener(self._weights, self._packages)
        flattener.add(ROOT, self._optimizers)
        return flattener


def comparable(slots: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Tensors:
    """The tensors, and in place of LAYOUT the Python numbers that have changed here or in the `other` state."""
    nodes = {**_layout(other)["before"], **_layout(slots)["nodes"]} if LAYOUT in slots else {}
    numbers = {
        path: torch.tensor(node[1], dtype=torch.float64 if isinstance(node[1], float) else None)
        for path, node in nodes.items()
        if node[0] == "value" and isinstance(node[1], (int, float))
    }
    return {**{name: slots[name] for name in slots if name != LAYOUT}, **numbers}


def _layout(slots: Mapping[str, Tensor]) -> dict[str, Any]:
    return dict(json.loads(slots[LAYOUT].cpu().numpy().tobytes()))


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _holds_state(kind: type, packages: set[str]) -> bool:
    """Objects of other classes are left as they are. So a file cannot have us build whatever it likes."""
    if issubclass(kind, (torch.optim.Optimizer, SimpleNamespace)):
        return True
    return _package(kind) in packages and not issubclass(kind, nn.Module)


class _Flattener:
    def __init__(self, weights: Mapping[str, Tensor], packages: set[str]) -> None:
        self.nodes: Nodes = {}
        self.tensors: Tensors = {}
        self._names, self._packages = {id(x): name for name, x in weights.items()}, packages
        self._seen: dict[int, str] = {}

    def add(self, path: str, value: Any) -> str:
        """Returns the path that it got. Two optimizers may keep state for one parameter."""
        while path in self.nodes:
            path += "'"
        self.nodes[path] = []
        self.nodes[path] = self._node(path, value)
        return path

    def _node(self, path: str, value: Any) -> Node:
        if value is None or isinstance(value, (bool, int, float, str)):
            return ["value", value]
        if isinstance(value, (torch.dtype, torch.device)):
            return [type(value).__name__, str(value)]
        if id(value) in self._names:
            return ["weight", self._names[id(value)]]
        if not isinstance(value, tuple) and self._seen.setdefault(id(value), path) != path:
            return ["same", self._seen[id(value)]]
        if isinstance(value, Tensor):
            self.tensors[path] = value.detach()
            return ["tensor"]
        if isinstance(value, (np.ndarray, np.generic)):
            self.tensors[path] = torch.from_numpy(np.array(value))
            return ["array"]
        if isinstance(value, torch.Generator):
            self.tensors[path] = value.get_state()
            return ["generator", str(value.device)]
        if isinstance(value, random.Random):
            return ["random", value.getstate()]
        return self._container(path, value)

    def _container(self, path: str, value: Any) -> Node:
        if isinstance(value, dict):
            return ["dict", self._children(path, value.items())]
        for name, kind in SEQUENCES.items():
            if isinstance(value, kind):
                return [name, self._children(path, enumerate(value)), getattr(value, "maxlen", None)]
        kind = type(value)
        if hasattr(value, "__dict__") and _holds_state(kind, self._packages):
            return ["object", self._children(path, vars(value).items()), kind.__module__, kind.__qualname__]
        return ["kept"]

    def _children(self, path: str, items: Iterable[tuple[Any, Any]]) -> list[list[Any]]:
        """For each, the node of its key and its path."""
        children = []
        for key, value in items:
            if id(key) in self._names:
                own = slot_name(self._names[id(key)], "")
            else:
                own = f"{path}{key}" if path.endswith(":") else f"{path}.{key}"
            is_of_the_place = isinstance(key, str) and key in PLACE_KEYS
            children.append([self._node(f"{own}#", key), self.add(own, _ABSENT if is_of_the_place else value)])
        return children


class _Restorer:
    """It changes what is there in place, as far as that fits."""

    def __init__(
        self,
        nodes: Nodes,
        tensors: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        packages: set[str],
        counts_on_host: bool,
    ) -> None:
        self._nodes, self._tensors, self._weights, self._packages = nodes, tensors, weights, packages
        self._counts_on_host = counts_on_host
        self._done: dict[str, Any] = {}
        self._taken = {id(x): x for x in weights.values()}  # must not be written to, or not once more

    def restored(self, path: str, current: Any) -> Any:
        self._done[path] = self._value(path, self._nodes[path], current)
        return self._done[path]

    def _value(self, path: str, node: Node, current: Any) -> Any:
        kind, *rest = node
        if kind == "value":
            return rest[0]
        if kind == "dtype":
            return _dtype(rest[0])
        if kind == "device":
            return current if isinstance(current, torch.device) else torch.device(rest[0])
        if kind == "weight":
            return self._weights[rest[0]]
        if kind == "same":
            return current if self._nodes[rest[0]] == ["kept"] else self._done[rest[0]]
        if kind == "kept":
            return current
        if kind == "array":
            return self._tensors[path].cpu().numpy().copy()[()]
        if kind == "generator":
            generator = current if isinstance(current, torch.Generator) else torch.Generator(rest[0])
            return generator.set_state(self._tensors[path].cpu())
        if kind == "random":
            (version, words, spare), own = rest[0], current if isinstance(current, random.Random) else random.Random()
            own.setstate((version, tuple(words), spare))
            return own
        current = _ABSENT if id(current) in self._taken else current
        self._taken[id(current)] = current
        if kind == "tensor":
            return self._tensor(path, current)
        if kind == "dict":
            self._done[path] = current if isinstance(current, dict) else {}
            self._fill(self._done[path], rest[0])
        elif kind == "object":
            self._done[path] = current if type(current).__qualname__ == rest[2] else self._blank(*rest[1:])
            self._fill(vars(self._done[path]), rest[0])
        else:
            return self._sequence(kind, rest[0], rest[1], current)
        return self._done[path]

    def _tensor(self, path: str, current: Any) -> Tensor:
        stored = self._tensors[path]
        if not (isinstance(current, Tensor) and (current.shape, current.dtype) == (stored.shape, stored.dtype)):
            weight = self._weights.get(path.partition(":")[0], next(iter(self._weights.values())))
            if path.endswith(":step") and self._counts_on_host:  # as torch's own optimizers keep it
                return stored.to("cpu", copy=True)
            if weight.shape == stored.shape:
                current = torch.empty_like(weight, dtype=stored.dtype)
            elif stored.ndim:  # which is a DTensor if the weight is one
                current = weight.new_empty(stored.shape, dtype=stored.dtype)
            else:
                return stored.to(weight.device, copy=True)
        target, part = parts_of(current.detach(), stored)
        target.copy_(part)
        return current

    def _fill(self, target: dict[Any, Any], children: list[list[Any]]) -> None:
        paths = {self._value("", key, _ABSENT): path for key, path in children}
        found = {key: self.restored(path, target.get(key, _ABSENT)) for key, path in paths.items()}
        target.clear()
        target.update({key: value for key, value in found.items() if value is not _ABSENT})

    def _sequence(self, kind: str, children: list[list[Any]], longest: int | None, current: Any) -> Any:
        olds = dict(enumerate(current)) if isinstance(current, SEQUENCES[kind]) else {}
        values = [self.restored(path, olds.get(index, _ABSENT)) for index, (_, path) in enumerate(children)]
        if kind == "list" and isinstance(current, list):
            current[:] = values
            return current
        if kind == "tuple" and isinstance(current, tuple) and hasattr(current, "_make"):  # a named one
            return current._make(values)
        return deque(values, longest) if kind == "deque" else SEQUENCES[kind](values)

    def _blank(self, module: str, name: str) -> Any:
        kind: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
        if not (isinstance(kind, type) and _holds_state(kind, self._packages)):
            raise InvalidInput(f"the stored state holds a {module}.{name}, which is no class of the optimizer's own")
        return kind.__new__(kind)  # type: ignore[call-overload]


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.rpartition(".")[2]), torch.dtype):
        raise ValueError(f"{name} is no type of a tensor")
    return dtype
