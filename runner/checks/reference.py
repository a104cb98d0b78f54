"""The reference: eager PyTorch on a copy of the model. Every device is compared with it."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Collection, ContextManager, Iterator

import torch
from torch import Tensor, nn

from runner.checks.measuring import measure
from runner.checks.rounding import Rounding
from runner.data import BatchSource
from runner.devices.deterministic import generator_states, without_randomness
from runner.devices.pytorch.executable import EagerExecutable, runs_python
from runner.errors import InvalidInput, JobError, describe
from runner.step import State, Step, Tensors, assign, merged, snapshot

DRIFT = 1e-6  # a relative change of an output that the order of sums does not explain
_THREADS = torch.get_num_threads()  # before an SDK changes it


class Reference:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.sample_outputs, self.is_random = validate_forward(used := step.copy())
        self.stays_random = False  # even with its randomness switched off
        if self.is_random:
            self.sample_outputs, self.stays_random = validate_forward(used := without_randomness(step))
        self.drifts = not self.stays_random and _drifts(used, step, self.sample_outputs)
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []

    @functools.cached_property
    def _executable(self) -> RoundedExecutable:
        return RoundedExecutable(without_randomness(self.step) if self.is_random else self.step.copy())

    def reset(self) -> None:
        """Back to the step's initial state, which frees its memory until the next use."""
        vars(self).pop("_executable", None)
        self._attributes = []

    def run(
        self, batch: Tensors, rate: float = 0.0, rounding: Rounding | None = None, wanted: Collection[str] | None = None
    ) -> Tensors:
        """A run with rounding repeats the last exact run, so the model's Python counters are first reset to match.

        It may leave out the gradients and updates of the parameters that are not `wanted`.
        """
        executable = self._executable
        executable.wanted = wanted if rounding else None
        if rounding is None:
            self._attributes = [(module, _numbers_in(module)) for module in executable.step.module.modules()]
        for module, numbers in self._attributes:
            vars(module).update(numbers)
        executable.rounding = rounding
        with _own_threads():
            return executable.call(batch, rate, randomness=False)

    def step_times(self) -> Iterator[float]:
        """The seconds of each step of a new copy, randomness and all, as a user's own loop would take them."""
        executable = EagerExecutable(self.step.copy())
        while True:
            with _own_threads():
                [outcome] = executable.run(BatchSource.repeating(self.step.sample), 1)
            yield outcome.seconds

    def live_state(self) -> State:
        return self._executable.live_state()

    def write_state(self, state: State) -> None:
        self._executable.write_state(state)


class RoundedExecutable(EagerExecutable):
    """Rounds in the forward and backward passes. The update stays exact, as devices keep weights in full precision."""

    def __init__(self, step: Step, rounding: Rounding | None = None) -> None:
        super().__init__(step)
        self.rounding = rounding
        self.wanted: Collection[str] | None = None

    def _arithmetic(self) -> ContextManager[Any]:
        return _decomposed(self.step.module, self.rounding) if self.rounding else nullcontext()

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        with nullcontext() if self.step.training else self._arithmetic():
            return super().call(batch, rate, randomness)

    def _gradients(self, batch: Tensors) -> Tensors:
        with self._arithmetic():
            return super()._gradients(batch)

    def _backward(self, loss: Tensor, gradient: Tensor) -> None:
        assert self.step.optimizer
        # Clipping needs every gradient, and a checkpoint's own backward pass is hidden from autograd.
        if self.wanted is None or self.step.optimizer.max_grad_norm is not None or runs_python(loss):
            super()._backward(loss, gradient)
        elif parameters := [p for name, p in self.step.trainable().items() if name in self.wanted]:
            torch.autograd.backward(loss, gradient, inputs=parameters)


@contextmanager
def on_the_host(module: nn.Module, arithmetic: ContextManager[Any]) -> Iterator[None]:
    """Runs the block's passes through `module` in one of the arithmetics of rounding.py."""
    with _own_threads(), _decomposed(module, arithmetic):
        yield


@contextmanager
def _decomposed(module: nn.Module, arithmetic: ContextManager[Any]) -> Iterator[None]:
    """Without fused kernels for attention and recurrent layers, whose inner products `arithmetic` would not reach."""
    with ExitStack() as stack:
        stack.callback(torch.backends.cuda.enable_flash_sdp, torch.backends.cuda.flash_sdp_enabled())
        torch.backends.cuda.enable_flash_sdp(False)  # it holds for the CPU too
        if any(isinstance(each, nn.RNNBase) for each in module.modules()):
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        stack.enter_context(arithmetic)
        yield


@contextmanager
def _own_threads() -> Iterator[None]:
    devices = torch.get_num_threads()
    torch.set_num_threads(_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(devices)


def _numbers_in(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, (int, float))}


def _drifts(used: Step, original: Step, first: Tensors) -> bool:
    """Whether a second call with the same tensors gives other outputs: the model then keeps state in Python."""
    weights, initial = used.weights(), original.weights()
    if any(name not in weights or weights[name].shape != x.shape for name, x in initial.items()):
        return False  # the device will say that a buffer changes its shape
    assign(weights, initial)
    second, _ = validate_forward(used)
    return any(key not in second or measure(second[key], x).error > DRIFT for key, x in first.items())


def validate_forward(step: Step) -> tuple[Tensors, bool]:
    """Run the forward pass, so that a model's own fault is never blamed on a device. Also says whether it is random."""
    before = generator_states()
    outputs = merged([_checked_outputs(step, part) for part in step.split(step.sample)])
    return outputs, generator_states() != before


def _checked_outputs(step: Step, batch: Tensors) -> Tensors:
    try:
        with torch.set_grad_enabled(step.training):
            outputs = step.module(**snapshot(batch))
    except JobError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in batch.items())
        raise InvalidInput(f"the model fails in eager PyTorch on a batch of {shapes}: {describe(error)}") from error
    if not (isinstance(outputs, dict) and outputs):
        found = "an empty one" if isinstance(outputs, dict) else f"a {type(outputs).__name__}"
        raise InvalidInput(f"the model must return a dict of tensors, but returns {found}")
    for key, value in outputs.items():
        if not isinstance(value, Tensor):
            raise InvalidInput(f"the model must return a dict of tensors, but its {key!r} is a {type(value).__name__}")
    if step.training and not ("loss" in outputs and outputs["loss"].numel() == 1):
        raise InvalidInput(f"to be trained, the model must return one number named loss; it returns {list(outputs)}")
    if step.training and not outputs["loss"].requires_grad:
        raise InvalidInput("the model's loss depends on no trainable parameter")
    return snapshot(outputs)
