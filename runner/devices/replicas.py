"""Data parallelism over torch.distributed. Replica 0 runs the job, and the others repeat its calls."""

from __future__ import annotations

import os
import socket
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist

from runner.devices.deterministic import switched_off
from runner.devices.eager import Eager
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.places import HOST
from runner.errors import DeviceUnavailable, raising
from runner.protocol.job import DeviceSettings, Mode
from runner.step import State, Step, Tensors, merged, snapshot

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
JOIN_S = 900.0  # other nodes may have weights to download first
IDLE_TIMEOUT = timedelta(days=20)  # the others wait while the first runs the reference. `timeout` bounds the job


def join(mode: Mode, rank: int, store_file: Path, on_gpu: bool, while_waiting: Callable[[], None]) -> None:
    """Returns once every replica is there."""
    place = mode.rendezvous or store_file
    with raising(DeviceUnavailable, f"the replicas cannot meet at {place}", OSError, RuntimeError):
        store = _store(mode, rank, store_file)
        store.add("present", 1)
        deadline = time.monotonic() + JOIN_S
        while (present := store.add("present", 0)) < mode.replicas:
            if time.monotonic() > deadline:
                raise DeviceUnavailable(f"only {present} of {mode.replicas} replicas came within {JOIN_S:g} s")
            while_waiting()
            time.sleep(0.1)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=mode.replicas, timeout=IDLE_TIMEOUT)


def _store(mode: Mode, rank: int, store_file: Path) -> dist.Store:
    if mode.rendezvous is None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        return dist.FileStore(str(store_file), mode.replicas)
    host, _, port = mode.rendezvous.rpartition(":")
    # Left to itself the store would listen on every interface.
    listener = socket.create_server((host, int(port))).detach() if rank == 0 else None
    return dist.TCPStore(host, int(port), is_master=rank == 0, wait_for_workers=False, master_listen_fd=listener)


class Replica(EagerExecutable):
    """Computes its share of each batch's micro-batches. All then make the same update."""

    def __init__(self, step: Step, device: Eager) -> None:
        super().__init__(step, device.place, device.arithmetic)
        self._rank = dist.get_rank()

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        return self._on_all("_call", batch, rate, randomness, self.step_number)

    def write_state(self, state: State) -> None:
        self._on_all("_write_state", state)

    def _on_all(self, method: str, *arguments: Any) -> Any:
        _from_first((method, *arguments))
        return getattr(self, method)(*arguments)

    def _call(self, batch: Tensors, rate: float, randomness: bool, step_number: int) -> Tensors:
        self.step_number = step_number
        with nullcontext() if randomness else switched_off(self.step.module):
            return super().call(batch, rate, randomness)

    def _write_state(self, state: State) -> None:
        super().write_state(state)

    def _gradients(self, batch: Tensors) -> Tensors:
        outputs = merged(self._share(batch, self._rank))
        # A parameter may get a gradient on only some replicas. All must reduce the same ones, or they would deadlock.
        parameters = list(self.step.trainable().values())
        reached = torch.tensor([float(p.grad is not None) for p in parameters], device=self._place)
        dist.all_reduce(reached)
        parameters = [parameter for parameter, count in zip(parameters, reached.tolist()) if count]
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        dist.all_reduce(flat)
        for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters])):
            parameter.grad = gradient.view(parameter.shape).to(parameter.dtype)
        gathered: list[Any] = [None] * self.step.replicas
        dist.all_gather_object(gathered, snapshot(outputs))
        buffers = _from_first(snapshot(dict(self.step.model.named_buffers())))
        self._set_buffers(buffers)
        return merged(gathered)


def _from_first(content: Any) -> Any:
    box = [content]
    dist.broadcast_object_list(box, src=0)
    return box[0]


class Replicated(Eager):
    """An eager device whose training steps are shared with the other replicas."""

    def __init__(self, settings: DeviceSettings, backend: str = "cpu") -> None:
        super().__init__(settings, backend)
        self.features = Eager.features | {"randomness_switch"}

    def compile(self, step: Step, folder: Path) -> EagerExecutable:
        if step.replicas == 1:  # an evaluation, or a program of the checks
            return super().compile(step, folder)
        replica = Replica(step, self)
        replica.write_state(replica.read_state())  # another node may have made other weights
        return replica

    def join(self, mode: Mode, rank: int, store_file: Path, while_waiting: Callable[[], None]) -> None:
        join(mode, rank, store_file, self.place != HOST, while_waiting)

    def follow(self, step: Step) -> None:
        """Repeat each call of the first replica, until that one stops its followers."""
        replica = Replica(step, self)
        while (call := _from_first(None)) is not None:
            getattr(replica, call[0])(*call[1:])

    def stop_followers(self) -> None:
        _from_first(None)
