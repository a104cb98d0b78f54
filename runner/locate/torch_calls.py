"""A part's calls of torch functions as dynamo records them, cut into smaller functions. They run on any device."""

from __future__ import annotations

import math
import operator
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map

from runner.checks.judging import Rules
from runner.devices.base import Device, Span
from runner.devices.pytorch import Torch, backends
from runner.errors import Phase
from runner.formats import FORMATS
from runner.locate import parts, standalone
from runner.locate.examiner import Examiner, Finding
from runner.locate.harness import OUTPUT, SLOT, numbered
from runner.locate.parts import Part
from runner.origins import Origin, is_user_code
from runner.protocol.job import Symptom
from runner.step import Step, snapshot


class TorchCalls:
    def __init__(self, part: Part, phase: Phase | None, examiner: Examiner) -> None:
        self._part = part
        self._calls: list[fx.Node] = []
        self._values: dict[fx.Node, Any] = {}
        self._gradients: dict[fx.Node, Tensor] = {}
        self._differentiated: set[fx.Node] = set()
        if phase != "update":
            step = part.step.copy()
            module = step.module.get_submodule(part.path)
            module.forward = backends.compiled(module.forward, lambda graph, _: _Recorder(graph, self._note).run)
            with backends.compiling():
                parts.run_passes(step)
        self.spans = [Span(_name(node), Origin(source=_source(node))) for node in self._calls]

    def case(self, kept: Sequence[int]) -> TorchCase | None:
        """Without any call, it is a function that copies its input."""
        calls = [self._calls[number] for number in kept]
        nodes = [node for call in calls for node in (call, *(user for user in call.users if self._is_item(user)))]
        read = [each for node in nodes or self._calls[:1] for each in node.all_input_nodes if each not in nodes]
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"x{number}") for number, node in enumerate(dict.fromkeys(read))}
        inputs = list(copies)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        results = [node for node in nodes if not node.users or any(user not in nodes for user in node.users)] or inputs
        if not (results := [node for node in results if isinstance(self._values[node], Tensor)]):
            return None
        graph.output([copies[node] if kept else graph.call_method("clone", (copies[node],)) for node in results])
        source = re.sub(r";  .*= None$", "", graph.python_code("self").src, flags=re.MULTILINE)
        function = Function(source.replace("(self, ", "(").replace("(self)", "()").strip())

        values = [self._values[node] for node in inputs]
        call = parts.Call.of(tuple(values), {})
        slots = zip(call.structure[0], inputs)
        call.differentiated = [slot[len(SLOT) :] for slot, node in slots if node in self._differentiated]
        call.outputs = numbered(OUTPUT, [self._values[node] for node in results])
        incoming = [self._gradients.get(node) for node in results]
        if call.differentiated:
            call.gradients = {key: x for key, x in zip(call.outputs, incoming) if x is not None}
        step = parts.make_part(self._part.step, "", function, call).step
        differentiated = [step.training and node in self._differentiated for node in inputs]
        data = {"inputs": values, "incoming": incoming, "differentiated": differentiated}
        keys = [slot[len(SLOT) :] if isinstance(slot, str) else "" for slot in call.structure[0]]
        data["varied_axes"] = [step.varied_axes.get(key, []) for key in keys]
        return TorchCase(step, function.source, data)

    def _note(self, node: fx.Node, value: Any) -> None:
        self._values[node] = tree_map(lambda x: snapshot({"": x})[""] if isinstance(x, Tensor) else x, value)
        if isinstance(value, Tensor) and value.requires_grad:
            self._differentiated.add(node)
            value.register_hook(lambda gradient: self._gradients.update({node: gradient.clone()}))
        has_tensors = numbered("", [value, *map(self._values.get, node.all_input_nodes)])
        calls_a_graph = any(isinstance(self._values.get(each), nn.Module) for each in node.all_input_nodes)
        if node.op in ("call_function", "call_method") and has_tensors and not (self._is_item(node) or calls_a_graph):
            self._calls.append(node)

    def _is_item(self, node: fx.Node) -> bool:
        """Whether it takes one result of a call that has several. It counts as part of that call."""
        return node.target is operator.getitem and isinstance(self._values.get(node.args[0]), (tuple, list))  # type: ignore[arg-type]


@dataclass(frozen=True)
class TorchCase:
    step: Step
    source: str
    data: dict[str, Any]

    def examine(self, examiner: Examiner) -> Finding:
        return examiner.examine(self.step)

    def write(self, folder: Path, device: Device, options: dict[str, Any], symptom: Symptom) -> None:
        if not isinstance(device, Torch):  # a vendor's SDK needs our adapter
            return
        data = {**self.data, "varied_axes": []} if device.dynamic is False else self.data
        torch.save(data, folder / "inputs.pt")
        floors = Rules(FORMATS[device.arithmetic]).floors("layer")
        script = standalone.torch_set_up(device, options) + "\n\n" + textwrap.dedent(self.source)
        standalone.write_script(folder, script, standalone.TORCH_MAIN, (floors.l2, floors.element))


class Function(nn.Module):
    """A module from the source of a function `forward`, so that it can be pickled."""

    def __init__(self, source: str) -> None:
        super().__init__()
        scope: dict[str, Any] = {"torch": torch, "operator": operator, "math": math, "device": torch.device}
        scope.update(inf=math.inf, nan=math.nan, __name__=__name__)
        exec(source, scope)
        self.source, self._function = source, scope["forward"]

    def forward(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> Any:
        return Function, (self.source,)


class _Recorder(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, note: Callable[[fx.Node, Any], None]) -> None:
        super().__init__(graph)
        self._note = note

    def run_node(self, n: fx.Node) -> Any:
        self._note(n, value := super().run_node(n))
        return value


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _source(node: fx.Node) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.stack_trace or "")
    return next((f"{file}:{line}" for file, line in reversed(frames) if is_user_code(file)), "")
