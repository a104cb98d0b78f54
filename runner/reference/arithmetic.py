"""torch's settings while the reference computes, whatever a device or the caller has made of them."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack, contextmanager
from typing import Any, Collection, ContextManager, Iterator

import torch
from torch import Tensor, nn

from runner.devices.pytorch import float32, places
from runner.devices.pytorch.executable import EagerExecutable, runs_python
from runner.reference.rounding import Rounding
from runner.step import State, Step, Tensors

_THREADS = torch.get_num_threads()  # before an SDK changes it
_ATTENTION_KERNELS = {"flash": False, "mem_efficient": False, "cudnn": False, "math": True}  # on the CPU too


@contextmanager
def computing(step: Step, place: torch.device, arithmetic: ContextManager[Any] | None = None) -> Iterator[None]:
    """In true float32, or in one of the arithmetics of rounding.py."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(_THREADS)
        stack.enter_context(float32.declared(place.type))
        stack.enter_context(places.autocast(place, None))
        stack.enter_context(step.patches.applied())
        if arithmetic:
            stack.enter_context(_without_fused_kernels(step.module))
            stack.enter_context(arithmetic)
        yield


@contextmanager
def _without_fused_kernels(module: nn.Module) -> Iterator[None]:
    """Another arithmetic would not reach the products within a kernel for attention or for a recurrent layer."""
    # Not through torch.backends, which refuses in any process that has imported torch's own test helpers.
    switches = [(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled)]
    if any(isinstance(each, nn.RNNBase) for each in module.modules()):
        switches.append((torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled))
    with ExitStack() as stack:
        for kernel, is_allowed in _ATTENTION_KERNELS.items():
            if enable := getattr(torch.backends.cuda, f"enable_{kernel}_sdp", None):
                stack.callback(enable, getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")())
                enable(is_allowed)
        for is_enabled, set_enabled in switches:
            stack.callback(set_enabled, is_enabled())
            set_enabled(False)
        yield


class RoundedExecutable(EagerExecutable):
    """Rounds in the forward and backward passes. The update stays exact, as devices keep weights in full precision."""

    def __init__(
        self, step: Step, place: torch.device, rounding: Rounding | None, wanted: Collection[str] | None = None
    ) -> None:
        super().__init__(step, place)
        self._rounding, self.wanted = rounding, wanted

    def passes(self, batch: Tensors) -> Tensors:
        """A step short of its update. The parameters are left with their clipped gradients."""
        if self.step.training:
            return {**self._gradients(batch), **self.step.clip_gradients()}
        with computing(self.step, self._place, self._rounding):
            return self._forward_pass(batch)

    def write_state(self, state: State) -> None:
        super().write_state(dataclasses.replace(state, weights=self.step.own_part(state.weights)))

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        with computing(self.step, self._place):
            return self._on_host(self._train(batch, rate) if self.step.training else self.passes(batch))

    def _gradients(self, batch: Tensors) -> Tensors:
        with computing(self.step, self._place, self._rounding):
            return super()._gradients(batch)

    def _backward(self, loss: Tensor, gradient: Tensor) -> None:
        assert self.step.optimizer
        # Clipping needs every gradient, and a checkpoint's own backward pass is hidden from autograd.
        if self.wanted is None or self.step.optimizer.max_grad_norm is not None or runs_python(loss):
            super()._backward(loss, gradient)
        elif parameters := [p for name, p in self.step.trainable().items() if name in self.wanted]:
            torch.autograd.backward(loss, gradient, inputs=parameters)
