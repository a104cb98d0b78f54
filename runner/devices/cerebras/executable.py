"""A step in `cerebras.pytorch`'s own loop.

On a cluster the traced function's Python runs once for each executor, so what changes with the step is a tensor.
"""

from __future__ import annotations

import math
import sys
import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from runner.data import BatchSource
from runner.devices.base import Executable, Outcome, static_batches
from runner.devices.cerebras.cluster import translating_errors
from runner.protocol.optimizer import Schedule
from runner.step import State, Step, Tensors, slot_name, snapshot

_casts_suspended = ExitStack()  # for the whole process, as the SDK's patches are


@dataclass(frozen=True)
class Batches:
    """The SDK's input function, and the iterable that it returns. A cluster's workers call it themselves."""

    source: BatchSource
    steps: int
    sample: Tensors

    def open(self) -> Batches:
        return self

    def __iter__(self) -> Iterator[Tensors]:
        return static_batches(self.source, self.steps, self.sample)


class ScheduledModule(nn.Module):
    """Holds the model, as compiling assigns `device`. The schedule is in buffers, so that one program serves all."""

    taken: Tensor
    lowest: Tensor
    peak: Tensor
    rising: Tensor
    steps: Tensor

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.model = step.module
        for name in ("taken", "lowest", "peak", "rising", "steps") if step.training else ():
            self.register_buffer(name, torch.zeros(()))

    def forward(self, batch: Tensors) -> Tensors:
        return self.model(**batch)

    def set(self, schedule: Schedule, taken: int) -> None:
        values = {"taken": taken, **{name: getattr(schedule, name) for name in ("lowest", "peak", "rising", "steps")}}
        _send(dict(self.named_buffers()), {name: torch.tensor(float(value)) for name, value in values.items()})

    def rate(self) -> Tensor:
        """As `Schedule.rate`."""
        falling = (self.steps - self.taken).clamp(min=0) / (self.steps - self.rising).clamp(min=1)
        height = torch.where(self.taken < self.rising, self.taken / self.rising.clamp(min=1), falling)
        return self.lowest + (self.peak - self.lowest) * height


@torch.no_grad()
def _send(targets: Tensors, values: Mapping[str, torch.Tensor]) -> None:
    for name, value in values.items():
        targets[name].copy_(value.contiguous())


class CerebrasExecutable(Executable):
    def __init__(self, cstorch: Any, backend: Any, step: Step, folder: Path, mixed: bool) -> None:
        self._cstorch, self._backend, self._step, self._folder, self._mixed = cstorch, backend, step, folder, mixed
        self._step_number = 0
        for buffer in step.module.buffers():  # the SDK cannot move an expanded view
            buffer.data = buffer.clone(memory_format=torch.contiguous_format)
        self._scheduled = ScheduledModule(step)
        self._forward = cstorch.compile(self._scheduled, backend)
        self._optimizer = self._sdk_optimizer() if step.training else None

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        cstorch, finished = self._cstorch, []
        executes = self._backend.is_e2e_execution
        if self._optimizer and executes:
            self._scheduled.set(schedule or self._step.schedule, self._step_number)
        torch.manual_seed(hash((self._step.seed, self._step_number)) % 2**32)
        self._backend.artifact_dir = self._folder
        loader = cstorch.utils.data.DataLoader(Batches.open, Batches(source, steps, self._step.sample))
        take_step = cstorch.trace(self._train if self._optimizer else self._infer)

        @cstorch.step_closure
        def deliver(outputs: Tensors) -> None:
            on_host = {key: x.float() if x.dtype == torch.bfloat16 else x for key, x in snapshot(outputs).items()}
            self._step_number += 1
            finished.append(Outcome(on_host, time.perf_counter() - started))

        _casts_suspended.close()
        try:
            with translating_errors():
                for batch in cstorch.utils.data.DataExecutor(loader, num_steps=steps):
                    while finished:  # a step's closure fires as the loop goes on
                        self._suspend_casts()
                        yield finished.pop(0)
                        _casts_suspended.close()
                    started = time.perf_counter()
                    deliver(take_step(batch))
        finally:
            self._suspend_casts()
        yield from finished

    def _suspend_casts(self) -> None:
        """From its first run on a cluster, the SDK makes torch's functions cast to half, those of the reference too."""
        if self._backend.is_csx:
            with suppress(AttributeError):  # the SDK has not patched them yet
                _casts_suspended.enter_context(self._cstorch.amp.disable_casts())

    def read_state(self) -> State:
        return State(self._fetch(self._step.weights()), self._fetch(self._slots()), self._step_number)

    def write_state(self, state: State) -> None:
        _send(self._step.weights(), state.weights)
        self._step_number, spec = state.step, self._step.optimizer
        if not (spec and self._optimizer):
            return
        betas = {"beta1_power": spec.beta1, "beta2_power": spec.beta2} if spec.name == "adamw" else {}
        for name, parameter in self._step.trainable().items():
            given = {slot: state.slots[key] for slot in spec.slots if (key := slot_name(name, slot)) in state.slots}
            given.update({key: torch.tensor(beta ** (state.step + 1)) for key, beta in betas.items()})
            with self._backend.device:  # replaced, as `load_state_dict` would: on a cluster these take no copy
                moved = {key: x.to(parameter.device) for key, x in snapshot(given).items()}
                self._optimizer.state[parameter].update(moved)

    @torch.no_grad()
    def _fetch(self, tensors: Tensors) -> Tensors:
        """As the SDK's checkpoints do. A parameter's own `to("cpu")` may answer with an earlier copy."""
        return {name: torch.empty(x.shape, dtype=x.dtype).copy_(self._backend.to_cpu(x)) for name, x in tensors.items()}

    def _slots(self) -> Tensors:
        names = self._step.optimizer.slots if self._step.optimizer else ()
        kept = {name: self._optimizer.state[p] for name, p in self._step.trainable().items() if self._optimizer}
        return {slot_name(name, slot): slots[slot] for name, slots in kept.items() for slot in names}

    def _infer(self, batch: Tensors) -> Tensors:
        with torch.no_grad():
            return self._forward_pass(batch)

    def _train(self, batch: Tensors) -> Tensors:
        optimizer, spec, scheduled = self._optimizer, self._step.optimizer, self._scheduled
        assert optimizer
        assert spec
        outputs = self._forward_pass(batch)
        outputs["loss"].backward()
        outputs = {**outputs, **self._step.clip_gradients()}
        now = {"lr": scheduled.rate()}
        if spec.name == "adamw":  # the SDK adds eps before its bias correction, and torch after
            decayed = torch.exp((scheduled.taken + 1) * math.log(spec.beta2 or sys.float_info.min))
            now["eps"] = spec.eps * (1 - decayed).sqrt()
        for group in optimizer.param_groups:
            group.update(now)
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:  # a tensor left here would count as the optimizer's state
            group.update({key: optimizer.defaults[key] for key in now})
        scheduled.taken += 1
        return outputs

    def _forward_pass(self, batch: Tensors) -> Tensors:
        with self._cstorch.amp.autocast() if self._mixed else nullcontext():
            return self._forward(batch)

    def _sdk_optimizer(self) -> Any:
        spec, groups, optim = self._step.optimizer, self._step.parameter_groups(), self._cstorch.optim
        assert spec
        if spec.name == "sgd":
            return optim.SGD(groups, lr=spec.lr, momentum=spec.momentum)
        return optim.AdamW(groups, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps)
