"""torch's deprecated TorchScript exporter, which is used only in this file."""

import inspect
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from runner.definitions import definition_of
from runner.errors import ExportError, describe
from runner.export.constants import ADVICE, frozen_tensor, with_other_values
from runner.export.graph import OPSET
from runner.export.legacy.rewrites import REWRITES, untraced
from runner.export.program import BATCH, DATA_DEPENDENT, NEXT, OUTPUT, cannot_export
from runner.host.seeding import seeded
from runner.origins import Origin, OriginTracker
from runner.step import Step

MARK = re.compile(r"call@(\d+)")
SHAPE_QUERIES = {Tensor.size, Tensor.numel, torch.numel, Tensor.__len__, Tensor.shape.__get__}  # type: ignore[attr-defined]
DETACHES = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
TO_PYTHON = {"__bool__", "__deepcopy__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


@dataclass(frozen=True)
class Call:
    """A call of a torch function by the model."""

    function: str
    origin: Origin
    tracked: bool = True  # by autograd


@dataclass(frozen=True)
class Forward:
    """The forward pass as torch wrote it. Its outputs are the model's, and then each buffer's final value."""

    graph: onnx.GraphProto
    weights: dict[str, str]  # the name in the model of each input that is a weight
    outputs: list[str]
    calls: list[Call]


def export_forward(step: Step) -> Forward:
    if "dynamo" not in inspect.signature(torch.onnx.export).parameters or not hasattr(torch.onnx, "TrainingMode"):
        cause = f"torch {torch.__version__} no longer has the TorchScript exporter"
        raise ExportError(f"{cause}. Use mode.exporter=fx2onnx")
    traced, file = _Traced(step.copy()), io.BytesIO()  # tracing runs the model, which moves its buffers
    other = _Traced(with_other_values(step), stops=True)
    with seeded(step.seed):
        _export(traced, file)
    with seeded(step.seed), suppress(_Stopped):
        _export(other, io.BytesIO())
    _require_same_constants(step, traced, other)
    return Forward(onnx.load_from_string(file.getvalue()).graph, traced.weights, traced.outputs, traced.marker.calls)


def _export(traced: "_Traced", file: io.BytesIO) -> None:
    step = traced.step
    try:
        torch.onnx.export(
            traced,
            tuple(tensor.clone() for tensor in step.sample.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=[BATCH + key for key in step.sample],
            training=torch.onnx.TrainingMode.PRESERVE,
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    except (ExportError, _Stopped):
        raise
    except Exception as error:
        call = traced.marker.blame(error)
        raise cannot_export("legacy", call.function, call.origin, describe(error).partition(". ")[0]) from error


def _require_same_constants(step: Step, traced: "_Traced", other: "_Traced") -> None:
    """The tracer keeps as a constant whatever it cannot follow, such as a tensor that went through NumPy."""
    for (scope, constant), (_, again) in zip(traced.constants, other.constants, strict=False):
        name = frozen_tensor(step, constant)
        if name or constant.shape != again.shape or not constant.isclose(again, 0, 0, equal_nan=True).all():
            call = marked_call(scope, traced.marker.calls) or Call("the code", Origin())
            cause = f"{name or 'a weight or an input'} would become a constant. {ADVICE}"
            raise cannot_export("legacy", call.function, call.origin, cause)


class _Stopped(Exception):
    """The trace is complete, and its graph is not needed."""


class _Traced(nn.Module):
    def __init__(self, step: Step, *, stops: bool = False) -> None:
        super().__init__()
        self.stops = stops
        self.constants: list[tuple[str, Tensor]] = []  # each with its scope
        self.step, self.module, self.training = step, step.module, step.training
        for module in step.module.modules():
            module._non_persistent_buffers_set.clear()  # or they would be compiled in as constants
        names = {id(tensor): name for name, tensor in step.weights().items()}
        stored = self.state_dict(keep_vars=True)
        self.weights = {key: names[id(tensor)] for key, tensor in stored.items() if id(tensor) in names}
        self.marker = _Marker(step)
        self.outputs: list[str] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad(), self.marker, self.marker.origins.following():
            results = self.module(**dict(zip(self.step.sample, tensors, strict=True)))
        self.constants = _constants_so_far()
        if self.stops:
            raise _Stopped
        buffers = dict(self.step.model.named_buffers())
        self.outputs = [*(OUTPUT + key for key in results), *(NEXT + name for name in buffers)]
        return *results.values(), *buffers.values()


class _Marker(TorchFunctionMode):
    """Opens a numbered scope around each torch call. The exporter keeps scopes in the names of its nodes."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.origins, self._training = OriginTracker(step.model), step.training
        self._buffers = set(map(id, step.model.buffers()))
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Shapes are static, so they are answered with plain numbers.
        if func in SHAPE_QUERIES or not torch._C._get_tracing_state():
            with untraced():
                return func(*args, **kwargs)
        # The tracer would keep the branch that the sample takes, and only warn.
        if func.__name__ in TO_PYTHON and _depends_on_inputs(args[0]):
            raise cannot_export("legacy", func.__name__, self.origins.origin(), DATA_DEPENDENT)
        if _in_autograd_function():
            if self._is_differentiated(args, kwargs):
                cause = "the exporter keeps only its forward method, so the gradient could be another"
                raise cannot_export("legacy", "an autograd.Function", self.origins.origin(), cause)
            return func(*args, **kwargs)  # a scope in here crashes the exporter
        if definition := definition_of(func):
            if self._is_differentiated(args, kwargs):
                cause = "the exporter would replace its own backward pass by that of its definition"
                raise cannot_export("legacy", func.__name__, self.origins.origin(), cause)
            with self:
                return definition(*args, **kwargs)
        if self._changes_a_buffer_twice(func, args):
            cause = "eager PyTorch changes this buffer again as a checkpoint recomputes, and the graph would not"
            raise cannot_export("legacy", func.__name__, self.origins.origin(), cause)
        if func in DETACHES:
            return self._detached(args[0])
        with self._scope(func.__name__, tracked=torch.is_grad_enabled()):
            rewritten = self._rewritten(func, args, kwargs)
            return func(*args, **kwargs) if rewritten is None else rewritten

    def _is_differentiated(self, *arguments: Any) -> bool:
        return self._training and any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(arguments))

    def _changes_a_buffer_twice(self, func: Any, args: Any) -> bool:
        in_checkpoint = self._training and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        writes = re.fullmatch(r"[a-z_0-9]*[a-z0-9]_|__i(add|sub|mul)__|__setitem__", func.__name__)
        return bool(in_checkpoint and writes and id(args[0]) in self._buffers)

    def _rewritten(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in REWRITES:
            return None
        try:
            inspect.signature(REWRITES[func]).bind(*args, **kwargs)
        except TypeError:  # another overload of the function
            return None
        with self:
            return REWRITES[func](*args, **kwargs)

    def _detached(self, tensor: Tensor) -> Tensor:
        """The exporter drops `detach`, so it is marked by a node that changes nothing."""
        with self._scope("detach", tracked=False):
            return tensor.detach().neg().neg() if tensor.is_floating_point() else tensor

    @contextmanager
    def _scope(self, function: str, tracked: bool) -> Iterator[None]:
        tracer = torch._C._get_tracing_state()
        tracer.push_scope(f"runner::call@{len(self.calls)}")
        self.calls.append(Call(function, self.origins.origin(), tracked))
        yield
        tracer.pop_scope()

    def blame(self, error: Exception) -> Call:
        """torch's message quotes the traced node, scope included, or else names its operator."""
        operator = re.search(r"aten::(\w+)|operator (\w+)", str(error))
        named = (operator[1] or operator[2]) if operator else "the code"
        alike = (call for call in self.calls if call.function.strip("_") in named or named in call.function)
        return marked_call(str(error), self.calls) or next(alike, Call(named, Origin(self.origins.module)))


def _constants_so_far() -> list[tuple[str, Tensor]]:
    graph: Any = torch._C._get_tracing_state().graph()
    nodes = [node for node in graph.findAllNodes("prim::Constant") if node.hasAttribute("value")]
    with untraced():
        return [(node.scopeName(), node.t("value")) for node in nodes if node.kindOf("value") == "t"]


def _in_autograd_function() -> bool:
    """Unlike no_grad, a Function turns forward-mode differentiation off as well."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def marked_call(text: str, calls: list[Call]) -> Call | None:
    """The innermost call of the first node that `text` names."""
    marks = next(filter(None, map(MARK.findall, text.splitlines())), None)
    return calls[int(marks[-1])] if marks else None


def _depends_on_inputs(tensor: Tensor) -> bool:
    pending, seen = [torch._C._get_value_trace(tensor)], set()  # type: ignore[attr-defined]
    while pending:
        value = pending.pop()
        if value.node().kind() == "prim::Param":
            return True
        if value.unique() not in seen:
            seen.add(value.unique())
            pending += value.node().inputs()
    return False
