"""Trace a step's forward and backward passes into one FX graph of ATen operators without side effects.

torch's private tracing interfaces are used only in this file.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.fx.traceback
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode

from runner.definitions import definition_of
from runner.errors import ExportError, describe
from runner.export.fx2onnx.definitions import AFTER_AUTOGRAD, BEFORE_AUTOGRAD, aten
from runner.export.fx2onnx.lstm import WholeLstmLayers
from runner.export.fx2onnx.rules import find_rule
from runner.export.fx2onnx.rules.quantized import WholeQuantizers
from runner.export.graph import Unsupported
from runner.export.program import DATA_DEPENDENT, cannot_export
from runner.export.randomness import Draw
from runner.origins import Origin, OriginTracker, is_user_code
from runner.recomputation import keeping_modes
from runner.step import Step, Tensors

_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
# torch decomposes these, but not their gradients.
_GRADIENT_FROM_DECOMPOSITION = [
    aten.grid_sampler_2d.default,
    *(getattr(aten, f"replication_pad{n}d").default for n in "123"),
]


def trace(step: Step) -> torch.fx.GraphModule:
    """It takes the weights and then the batch. It returns the outputs, the buffers and the gradients, each by name."""
    weights, trainable = step.weights(), step.trainable()
    buffers = list(step.buffers())
    prefix, homes = (f"{step.root}." if step.root else ""), _homes(step)
    labeller = _Labeller(OriginTracker(step.model))

    def passes(*tensors: Tensor) -> list[Tensors]:
        # Clones, so that what the model changes in place becomes a new value of the graph.
        given = {
            name: tensor.detach().requires_grad_() if name in trainable else tensor.clone()
            for name, tensor in zip(weights, tensors, strict=False)
        }
        state = {home: given[name] for home, name in homes.items()}
        batch = {key: tensor.clone() for key, tensor in zip(step.sample, tensors[len(weights) :], strict=True)}
        # The module keeps the tracer's tensors through both passes, since a checkpoint calls it again in the second.
        with (
            _reparametrize_module(step.module, state),
            labeller,
            keeping_modes(),
            WholeLstmLayers(),
            WholeQuantizers(),
            labeller.origins.following(),
            torch.set_grad_enabled(step.training),
        ):
            results = step.module(**batch)
            if step.training:
                results["loss"].backward()  # a reentrant checkpoint refuses `autograd.grad`
        gradients = {name: gradient for name in trainable if (gradient := given[name].grad) is not None}
        for name, x in {**results, **gradients}.items():
            if x.is_complex() or x.dtype == torch.bfloat16:
                raise ExportError(f"fx2onnx cannot export {name}: no output or parameter may be of type {x.dtype}.")
        return [dict(results), {name: state[prefix + name] for name in buffers}, gradients]

    tracer = make_fx(
        dispatch_functionalize(passes, FunctionalTensorMode()),
        _decompositions(),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,  # tensors kept as plain attributes become constants
    )
    # One tensor under two names would be traced as one input.
    examples = [tensor.detach().contiguous() for tensor in (*weights.values(), *step.sample.values())]
    try:
        with (
            _compiling_state_context(),  # libraries then avoid branches on a tensor's values, as for torch.export
            torch.random.fork_rng(devices=[]),
            _cumulative_averages(step.module),
            _defined_before_autograd(),
            enable_python_dispatcher(),
            torch.fx.traceback.preserve_node_meta(),
            # Fused kernels for attention and recurrent layers would hide the arithmetic.
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        ):
            return tracer(*examples)
    except ExportError:
        raise
    except Exception as error:
        raise labeller.blame(error) from error


@contextmanager
def _cumulative_averages(model: torch.nn.Module) -> Iterator[None]:
    """With `momentum=None`, BatchNorm reads its count of batches in Python. This does the same update in tensors."""
    before: dict[str, Tensor] = {}

    def start(module: Any, *_: Any) -> None:
        before.update({name: getattr(module, name).clone() for name in ("running_mean", "running_var")})
        module.momentum = 1.0

    def finish(module: Any, *_: Any) -> None:
        module.momentum = None
        for name, old in before.items():
            setattr(module, name, old + (getattr(module, name) - old) / module.num_batches_tracked)

    with ExitStack() as stack:
        for module in model.modules():
            if (
                isinstance(module, _BatchNorm)
                and module.momentum is None
                and module.training
                and module.track_running_stats
            ):
                stack.enter_context(module.register_forward_pre_hook(start))
                stack.enter_context(module.register_forward_hook(finish, always_call=True))
        yield


def _homes(step: Step) -> dict[str, str]:
    """The name of the weight in each attribute that holds one, by the attribute's path.

    A module that is registered twice counts once: torch would otherwise leave the tracer's tensors in it.
    """
    names = {id(tensor): name for name, tensor in step.weights().items()}
    return {
        home: names[id(tensor)]
        for path, module in step.model.named_modules(prefix=step.root)
        for members in (module.named_parameters, module.named_buffers)
        for home, tensor in members(prefix=path, recurse=False, remove_duplicate=False)
    }


def label_of(node: torch.fx.Node) -> tuple[str, Origin]:
    """The operator that the model called, before any decomposition, and where it did."""
    return node.meta.get("custom", {}).get("label", (str(node.target), Origin()))


def draw_of(node: torch.fx.Node) -> Draw | None:
    return node.meta.get("custom", {}).get("draw")


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """The definitions, in simpler operators, of those that have no rule. Most are torch's own."""
    known: dict[Any, Callable[..., Any]] = {**decomposition_table, **core_aten_decompositions(), **AFTER_AUTOGRAD}
    return {operator: definition for operator, definition in known.items() if not find_rule(operator)}


@contextmanager
def _defined_before_autograd() -> Iterator[None]:
    definitions = {operator: decomposition_table[operator] for operator in _GRADIENT_FROM_DECOMPOSITION}
    definitions |= BEFORE_AUTOGRAD
    with ExitStack() as stack:
        for operator, definition in definitions.items():
            stack.enter_context(mock.patch.dict(operator.py_kernels, {torch._C.DispatchKey.AutogradCPU: definition}))
            stack.enter_context(mock.patch.dict(operator._dispatch_cache, clear=True))
        yield


class _Labeller(TorchDispatchMode):
    """Labels each operator with its origin, and each random one with its draw."""

    def __init__(self, origins: OriginTracker) -> None:
        super().__init__()
        self.origins = origins
        self._unfinished: tuple[str, Origin] | None = None
        self._calls = itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._unfinished = (str(func), self.origins.origin_in_dispatch())
        draw = self._next_draw() if torch.Tag.nondeterministic_seeded in func.tags else None
        with torch.fx.traceback.annotate({"label": self._unfinished, "draw": draw}):
            # Here autograd has already recorded a custom operator, so its own backward pass is the one exported.
            result = (definition_of(func) or func)(*args, **(kwargs or {}))
        self._unfinished = None
        return result if func._schema.returns else None

    def _next_draw(self) -> Draw:
        """Fake tensors leave the generator alone, so its seed stands for its state and is moved on here.

        A checkpoint rewinds the generator to repeat its masks, which thus gives the same draws again.
        """
        state = torch.initial_seed()
        torch.default_generator.manual_seed(hash((state, 1)))
        return Draw(state, call=next(self._calls))

    def blame(self, error: Exception) -> Exception:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)]
        source = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        operator, origin = self._unfinished or ("the code", Origin(self.origins.module, "forward", source))
        cause = DATA_DEPENDENT if isinstance(error, _NEEDS_VALUES) else describe(error)
        cause = str(error) if isinstance(error, Unsupported) else cause
        return cannot_export("fx2onnx", operator, origin, cause)
