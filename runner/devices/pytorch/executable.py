"""A step in eager PyTorch on any torch device. The reference computes with it too."""

from __future__ import annotations

import functools
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

import torch

from runner.data import BatchSource
from runner.devices.base import Arithmetic, HostDriven, Span
from runner.devices.effects import Effects
from runner.devices.profiling import OperatorTimer
from runner.devices.pytorch import float32, places
from runner.devices.pytorch.optimizers import TorchOptimizer, make_optimizer
from runner.devices.pytorch.places import AUTOCAST, HOST
from runner.host import layouts
from runner.protocol.optimizer import UpdateSite
from runner.step import State, Step, Tensors, assign, merged, snapshot

FIRST_LOSS_SCALE = 2.0**16


class EagerExecutable(HostDriven):
    update_site: UpdateSite = "eager"

    def __init__(self, step: Step, place: torch.device = HOST, arithmetic: Arithmetic = "fp32") -> None:
        super().__init__(step)
        self.forward: Callable[..., Tensors] = places.move(step.module, place)
        self._place, self._autocast, self._tf32 = place, AUTOCAST.get(arithmetic), arithmetic == "tf32"
        self._loss_scale = FIRST_LOSS_SCALE if arithmetic == "fp16" else 1.0
        self.takes_views = place.type not in layouts.WITHOUT_ADDRESSES

    @functools.cached_property
    def optimizer(self) -> TorchOptimizer:
        return make_optimizer(self.step)

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        with float32.declared(self._place.type, tf32=self._tf32):
            return self._on_host(self._train(batch, rate) if self.step.training else self._forward_pass(batch))

    def _train(self, batch: Tensors, rate: float) -> Tensors:
        outputs = self._gradients(batch) if self._loss_scale == 1 else self._gradients_without_overflow(batch)
        places.flush(self._place)  # an update that reads a value would otherwise run the passes more than once
        outputs = {**outputs, **self.step.clip_gradients()}
        if self.gradient_hook:
            self.gradient_hook(self.optimizer.gradients())
        self.optimizer.update(rate, self.step_number)
        self.optimizer.zero_grad()
        return outputs

    def _forward_pass(self, batch: Tensors, number: int = 0) -> Tensors:
        # As on onnxruntime, dropout depends on the seed and on the numbers of the step and the micro-batch alone.
        places.seed(self._place, hash((self.step.seed, self.step_number, number)) % 2**32)
        self.effects = effects = Effects(batch, layouts.copy_together(batch, self._place), self._autocast)
        with torch.set_grad_enabled(self.step.training), places.autocast(self._place, self._autocast):
            outputs = self.forward(**effects.arguments)
        effects.note_outputs(outputs)
        return outputs

    def _gradients(self, batch: Tensors) -> Tensors:
        """Computes each replica's share in turn. The first replica runs last, because its buffers are the ones kept."""
        buffers = snapshot(self.step.buffers()) if self.step.replicas > 1 else {}
        outputs: list[Tensors] = []
        for replica in reversed(range(self.step.replicas)):
            self._set_buffers(buffers)
            outputs[:0] = self._share(batch, replica)
        return merged(outputs)

    def _share(self, batch: Tensors, replica: int) -> list[Tensors]:
        """Add the gradients of one replica's micro-batches, and return their outputs."""
        parts, count = self.step.split(batch), self.step.micro_batches // self.step.replicas
        found = []
        for number in range(replica * count, (replica + 1) * count):
            with self.step.micro_batch(number) as drawn_as:
                outputs = self._forward_pass(parts[number], drawn_as)
                self._backward(outputs["loss"], torch.full_like(outputs["loss"], self._loss_scale / len(parts)))
            found.append({key: x.detach().clone() for key, x in outputs.items()})  # one may be a view of a weight
        return found

    def _backward(self, loss: torch.Tensor, gradient: torch.Tensor) -> None:
        loss.backward(gradient)

    def _set_buffers(self, buffers: Tensors) -> None:
        if buffers:
            assign(self.step.weights(), buffers)

    def _gradients_without_overflow(self, batch: Tensors) -> Tensors:
        """Loss scaling for float16. Where GradScaler would skip the step, this repeats it at half the scale."""
        buffers = {name: buffer.clone() for name, buffer in self.step.buffers().items()}
        while True:
            outputs = self._gradients(batch)
            parameters = self.step.module.parameters()
            gradients = [p.grad.div_(self._loss_scale) for p in parameters if p.grad is not None]
            if self._loss_scale == 1 or self.step.is_true_everywhere([x.isfinite().all() for x in gradients]):
                return outputs
            self._loss_scale /= 2
            self.step.module.zero_grad(set_to_none=True)
            self._set_buffers(buffers)

    def _on_host(self, outputs: Tensors) -> Tensors:
        places.synchronize(self._place)
        return {key: x.float() if x.dtype == self._autocast else x for key, x in snapshot(outputs).items()}

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        timer = OperatorTimer(self.step, functools.partial(places.synchronize, self._place))
        with ExitStack() as stack:
            for optimizer in self.optimizer.members if self.step.training else ():
                stack.enter_context(optimizer.register_step_pre_hook(lambda own, *_: timer.begin_update(own)))
                stack.enter_context(optimizer.register_step_post_hook(lambda *_: timer.end_update()))
            with timer.origins.following(), timer:
                deque(self.run(source, steps), 0)
        return timer.spans

    def read_state(self) -> State:
        return self._own_tensors().copy()

    def live_state(self) -> State:
        return self._own_tensors()

    def write_state(self, state: State) -> None:
        optimizer = self.optimizer if self.step.training else None  # a custom one is made from the first weights
        assign(self.step.weights(), state.weights)
        self.step_number = state.step
        if optimizer:
            optimizer.write(state.slots, state.step)

    def close(self) -> None:
        vars(self).clear()

    def _own_tensors(self) -> State:
        slots = self.optimizer.read() if self.step.training else {}
        return State({name: x.detach() for name, x in self.step.weights().items()}, slots, self.step_number)


def runs_python(loss: torch.Tensor) -> bool:
    """Whether the backward pass has an autograd.Function in it."""
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in backward_nodes(loss))


def backward_nodes(loss: torch.Tensor) -> set[Any]:
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
