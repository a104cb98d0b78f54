"""Calling torch.compile so that it really compiles: nothing from an earlier step, check or process takes its place."""

from __future__ import annotations

import functools
import importlib
import sys
import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Callable, ContextManager, Iterator
from unittest import mock

import torch

from runner.devices.pytorch.watching import Watch
from runner.errors import DeviceUnavailable, InvalidInput, suggest
from runner.host.imports import resolve
from runner.recomputation import RecomputedMode, keeping_modes

# The keys of these caches leave out the compiler's own code, such as a lowering that the user has registered.
# The caches of kernels and of autotuning stay on, since their key is the generated source.
GRAPH_CACHES = ("fx_graph_cache", "fx_graph_remote_cache")
LOCAL_CACHES = {"torch._inductor.config": "fx_graph_cache", "torch._functorch.config": "enable_autograd_cache"}
SETTINGS: dict[str, dict[str, Any]] = {
    "torch._inductor.config": dict.fromkeys(GRAPH_CACHES, False),
    "torch._functorch.config": {"enable_autograd_cache": False, "enable_remote_autograd_cache": False},
    "torch._dynamo.config": {
        "caching_precompile": False,
        "automatic_dynamic_local_pgo": False,
        "automatic_dynamic_remote_pgo": False,
        # The frames after a graph break are the model's own code, which all its steps share and each compiles anew.
        **dict.fromkeys(("recompile_limit", "accumulated_recompile_limit", "cache_size_limit"), 1 << 16),
        "skip_nnmodule_hook_guards": False,
        "suppress_errors": False,
    },
}


def find_backend(name: str) -> Any:
    if "." in name or ":" in name:
        if not callable(backend := resolve(name, DeviceUnavailable)):
            raise InvalidInput(f"device.compiler={name} is not a function")
        return backend
    if name not in (known := importlib.import_module("torch._dynamo").list_backends(exclude_tags=())):
        advice = "Name your own by its dotted path, or register it in a module of device.imports"
        raise InvalidInput(f"device.compiler: torch.compile has no backend {name!r}. {suggest(name, known)} {advice}.")
    return name


def require_valid(compiler: str | None, dynamic: object, mode: object, options: dict[str, Any]) -> None:
    if not (dynamic is None or isinstance(dynamic, bool)):
        raise InvalidInput(f"device.dynamic must be true, false or null, and not {dynamic!r}")
    if compiler is None and (dynamic or mode):
        raise InvalidInput("device.dynamic and device.mode are for torch.compile; name a backend with device.compiler")
    if mode and options:
        raise InvalidInput("torch.compile takes either device.mode or device.options, and not both")
    if not (mode and compiler == "inductor"):
        return
    if mode not in (known := importlib.import_module("torch._inductor").list_mode_options()):
        raise InvalidInput(f"device.mode: inductor has no mode {mode!r}. {suggest(str(mode), known)}")


def compiled(
    function: Callable[..., Any],
    backend: Any,
    options: dict[str, Any] | None = None,
    watch: Watch | None = None,
    *,
    dynamic: bool | None = False,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Call the result only within `compiling`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    # After a graph break dynamo would compile a mode's handler by itself, and reuse that for other functions.
    for each in RecomputedMode.__subclasses__():
        torch._dynamo.eval_frame.skip_code(each.__torch_function__.__code__)
    # Dynamo remembers by code object that a frame could not be compiled.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=_Unshared(backend, options, watch, dynamic, mode), dynamic=dynamic)


def give_own_frames(root: torch.nn.Module) -> None:
    """After a graph break, such as DDP and FSDP make, dynamo would leave the modules of torch.nn to eager PyTorch."""

    def in_own_frame(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            return forward(*arguments, **keywords)

        call.__code__ = call.__code__.replace()  # or the shapes of one module would count as another's
        return call

    for module in root.modules():
        if (getattr(module.forward, "__module__", None) or "").startswith("torch.nn.modules."):
            module.forward = in_own_frame(module.forward)


@contextmanager
def compiling() -> Iterator[None]:
    with keeping_modes(), ExitStack() as stack:
        for name, settings in SETTINGS.items():
            config = importlib.import_module(name)
            if known := {key: value for key, value in settings.items() if hasattr(config, key)}:
                stack.enter_context(config.patch(known))
        # TORCHINDUCTOR_FX_GRAPH_CACHE=1 overrules the setting. A new tag then makes every key a new one.
        if getattr(torch._inductor.config, "fx_graph_cache", False):
            stack.enter_context(importlib.import_module("torch.compiler.config").patch(cache_key_tag=uuid.uuid4().hex))
        yield


class SeenShapes:
    """Dynamo makes a size symbolic once a line of code has had two. This keeps one program's sizes from all others."""

    def __init__(self) -> None:
        self._owner = sys.modules.get("torch._dynamo.pgo")  # before torch 2.6, each code object keeps its own
        self._by_code: Any = defaultdict(self._owner.CodeState) if self._owner else None

    def in_force(self) -> ContextManager[Any]:
        return mock.patch.object(self._owner, "_CODE_STATE", self._by_code) if self._owner else nullcontext()


class OwnGraphCache:
    """torch's caches of whole graphs, as the user has set them, but with no entry of any other program.

    A program that is compiled again may be handed its own earlier graph. If the key leaves something out, that graph is
    wrong, and the user's program is wrong in the same way. Make it outside `compiling`, and use it within.
    """

    def __init__(self) -> None:
        self._settings: list[tuple[Any, dict[str, Any]]] = []
        with suppress(ImportError, AttributeError):  # an old torch has no tag, and its caches stay off
            tagged = importlib.import_module("torch.compiler.config")
            settings = [(tagged, {"cache_key_tag": tagged.cache_key_tag + uuid.uuid4().hex})]
            for name, key in LOCAL_CACHES.items():
                config = importlib.import_module(name)
                settings.append((config, {key: getattr(config, key)}))
            self._settings = settings

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            for config, settings in self._settings:
                stack.enter_context(config.patch(settings))
            yield


def never_giving_up() -> ContextManager[Any]:
    """For code that its user has compiled. At dynamo's limit of recompiles it raises, and does not go on eagerly."""
    config = sys.modules.get("torch._dynamo.config")
    if not (config and hasattr(config, "fail_on_recompile_limit_hit")):
        return nullcontext()
    return config.patch(fail_on_recompile_limit_hit=True, suppress_errors=False)


def backend_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    if name != "inductor":
        return options
    return {key: value for key, value in _dotted(options, torch._inductor.list_options()) if key not in GRAPH_CACHES}


class _Unshared:
    """A backend that equals no other. Dynamo gives a frame the graphs that an equal backend has made for it."""

    graphs_run = 0  # by all of them

    def __init__(
        self, backend: Any, options: dict[str, Any] | None, watch: Watch | None, dynamic: bool | None, mode: str | None
    ) -> None:
        self._compile: Callable[..., Any]
        if backend == "inductor":
            self._compile = function = torch._TorchCompileInductorWrapper(mode, options, dynamic)
        else:
            function = importlib.import_module("torch._dynamo.backends.registry").lookup_backend(backend)
            keywords = {"options": options, "mode": None if mode == "default" else mode}
            self._compile = functools.partial(function, **{key: value for key, value in keywords.items() if value})
        if watch:
            self._compile = functools.partial(watch.compile, self._compile)
        self.__name__ = getattr(backend, "__name__", str(backend))
        self.reset = getattr(function, "reset", lambda: None)  # for torch.compiler.reset

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        program = self._compile(graph, inputs)

        def counted(*arguments: Any) -> Any:
            _Unshared.graphs_run += 1
            return program(*arguments)

        return counted if callable(program) else program


def graphs_run() -> int:
    """In this process so far."""
    return _Unshared.graphs_run


def uncounted() -> ContextManager[Any]:
    """The graphs that run within it do not show that the model's have."""
    return mock.patch.object(_Unshared, "graphs_run", 0)


def _dotted(options: dict[str, Any], known: list[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Hydra nests `triton.cudagraphs`, but some options take a dict."""
    for name, value in options.items():
        if isinstance(value, dict) and prefix + name not in known:
            yield from _dotted(value, known, f"{prefix}{name}.")
        else:
            yield prefix + name, value
