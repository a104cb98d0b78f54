"""A step in a PopTorch executor. One call takes the batches of all device iterations, replicas and micro-batches."""

from __future__ import annotations

import importlib
import shutil
import time
from collections import deque
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from runner.data import BatchSource
from runner.devices.base import Executable, Outcome, Span, static_batches
from runner.errors import InvalidInput
from runner.protocol.optimizer import Schedule
from runner.step import State, Step, Tensors, assign, merged, snapshot

PROGRAM = "program.poptorch"


class Positional(nn.Module):
    """PopTorch cuts every input along its first axis and joins every output there, so each gets an axis for that."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.module, self.keys = step.module, list(step.sample)
        self.scalars = [key for key, tensor in step.sample.items() if not tensor.ndim]

    def forward(self, tensors: tuple[Tensor, ...]) -> Tensors:
        outputs = self.module(**{key: x[0] if key in self.scalars else x for key, x in zip(self.keys, tensors)})
        if self.training:  # marks what is to be differentiated
            outputs = {**outputs, "loss": importlib.import_module("poptorch").identity_loss(outputs["loss"], "none")}
        return {key: tensor.unsqueeze(0) for key, tensor in outputs.items()}


class Ipus:
    """A job's programs share the same IPUs, and only one is attached at a time."""

    def __init__(self) -> None:
        self.executors: list[Any] = []

    def release(self) -> None:
        for executor in self.executors:
            if executor.isAttachedToDevice():
                executor.detachFromDevice()

    def close(self) -> None:
        while self.executors:
            self.executors.pop().destroy()


class IpuExecutable(Executable):
    """PopTorch's optimizer state is not torch's, and integer buffers are constants, so neither is read."""

    def __init__(self, ipus: Ipus, executor: Any, optimizer: Any, step: Step, folder: Path) -> None:
        self.executor, self._ipus, self._optimizer, self._step, self._folder = executor, ipus, optimizer, step, folder
        ipus.executors.append(executor)
        self._step_number = 0
        self._rate: float | None = None
        self._host_is_stale = False
        # PopTorch goes through the replicas within each round of accumulation. A Step gives each replica one stretch.
        rounds = step.micro_batches // step.replicas
        self._order = [replica * rounds + turn for turn in range(rounds) for replica in range(step.replicas)]

    def stacked(self, batches: Sequence[Tensors]) -> tuple[Tensor, ...]:
        parts = [split[number] for split in map(self._step.split, batches) for number in self._order]
        return tuple(torch.cat([torch.atleast_1d(part[key]) for part in parts]) for key in self._step.sample)

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        at_once = self._step.device_iterations
        if steps % at_once:
            raise InvalidInput(f"this program takes {at_once} steps at a time, and cannot take {steps}")
        batches = static_batches(source, steps, self._step.sample)
        for _ in range(steps // at_once):
            inputs = self.stacked([next(batches) for _ in range(at_once)])
            self._attach()
            started = time.perf_counter()
            self._send_rate((schedule or self._step.schedule).rate(self._step_number))
            outputs = snapshot(self.executor(inputs))
            seconds = (time.perf_counter() - started) / at_once
            self._host_is_stale = self._step.training
            self._step_number += at_once
            yield from (Outcome(self._of_iteration(outputs, number), seconds) for number in range(at_once))

    def read_state(self) -> State:
        self._refresh_host()
        weights = {name: x for name, x in self._step.weights().items() if x.is_floating_point()}
        return State(snapshot(weights), step=self._step_number)

    def write_state(self, state: State) -> None:
        if state.weights:
            self._refresh_host()
            assign(self._step.weights(), state.weights)
            if self.executor.isAttachedToDevice():  # otherwise attaching sends them
                self.executor.copyWeightsToDevice()
        self._step_number = state.step

    def save(self, folder: Path, *, alone: bool) -> None:
        self._refresh_host()
        self.executor.save(str(folder / PROGRAM), export_model=alone)

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        deque(self.run(source, steps), 0)
        # Poplar may complete its report only as the process exits, so it gets a link to where that belongs.
        report, final = self._folder / "popvision", folder / "popvision"
        report.mkdir(exist_ok=True)
        shutil.move(str(report), final)
        report.symlink_to(final.absolute())
        return []

    def close(self) -> None:
        self._ipus.executors[:] = [each for each in self._ipus.executors if each is not self.executor]
        self.executor.destroy()

    def _attach(self) -> None:
        if not self.executor.isAttachedToDevice():
            self._ipus.release()
            self.executor.attachToDevice()

    def _refresh_host(self) -> None:
        if self._host_is_stale and self.executor.isAttachedToDevice():  # detaching has fetched them
            self.executor.copyWeightsToHost()
        self._host_is_stale = False

    def _send_rate(self, rate: float) -> None:
        if self._optimizer and rate != self._rate:
            for group in self._optimizer.param_groups:
                group["lr"] = self._rate = rate
            self.executor.setOptimizer(self._optimizer)

    def _of_iteration(self, outputs: Tensors, number: int) -> Tensors:
        first = number * len(self._order)
        places = [first + self._order.index(part) for part in range(len(self._order))]
        return merged([{key: tensor[place] for key, tensor in outputs.items()} for place in places])


def sdk_optimizer(poptorch: Any, step: Step) -> Any:
    if not (spec := step.optimizer):
        return None
    groups = step.parameter_groups()
    shared = {"lr": spec.lr, "weight_decay": groups[0]["weight_decay"]}
    if spec.max_grad_norm is not None:
        shared["max_grad_norm"] = spec.max_grad_norm
    if spec.name == "sgd":  # one tensor for the velocity and the gradients' sum would be less exact
        return poptorch.optim.SGD(groups, momentum=spec.momentum, use_combined_accum=False, **shared)
    return poptorch.optim.AdamW(groups, betas=(spec.beta1, spec.beta2), eps=spec.eps, bias_correction=True, **shared)
