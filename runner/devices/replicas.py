"""Data parallelism over torch.distributed. Replica 0 runs the job, and the others repeat its calls."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Callable

import torch
import torch.distributed as dist

from runner.devices import messages
from runner.devices.deterministic import switched_off
from runner.devices.pytorch import Torch
from runner.devices.pytorch.executable import EagerExecutable
from runner.devices.pytorch.places import HOST
from runner.errors import DeviceUnavailable, raising
from runner.protocol.job import DeviceSettings, Mode
from runner.step import State, Step, Tensors, merged, snapshot
from runner.storage.checkpoint import flat_tensors, state_from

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
    host, _, port = (mode.rendezvous or "").rpartition(":")
    if mode.nodes == 1 or ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        for library in ("GLOO", "NCCL"):  # which would listen on the machine's network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", LOOPBACK)
    if mode.rendezvous is None:
        return dist.FileStore(str(store_file), mode.replicas)
    # Left to itself the store would listen on every interface.
    listener = socket.create_server((host, int(port))).detach() if rank == 0 else None
    return dist.TCPStore(host, int(port), is_master=rank == 0, wait_for_workers=False, master_listen_fd=listener)


class Replica(EagerExecutable):
    """Computes its share of each batch's micro-batches. All then make the same update."""

    def __init__(self, step: Step, device: Torch) -> None:
        super().__init__(step, device.place, device.arithmetic)
        self._rank = dist.get_rank()
        self.takes_views = False  # the others get their batches as messages

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        order = {"do": "call", "step": self.step_number, "rate": rate, "randomness": randomness}
        messages.send(order, batch, self._place)
        return self._call(batch, rate, randomness)

    def write_state(self, state: State) -> None:
        messages.send({"do": "write_state", "step": state.step}, flat_tensors(state), self._place)
        super().write_state(state)

    def follow(self) -> None:
        """Repeat each call of the first replica, until that one stops its followers."""
        while True:
            order, tensors = messages.receive(0, self._place)
            if order["do"] == "call":
                self.step_number = order["step"]
                self._call(tensors, order["rate"], order["randomness"])
            elif order["do"] == "write_state":
                super().write_state(state_from(tensors, order["step"]))
            else:
                return

    def _call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        with nullcontext() if randomness else switched_off(self.step.module):
            return super().call(batch, rate, randomness)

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
        self._set_buffers(self._of_replica(0, self.step.buffers()))
        return merged([self._of_replica(rank, outputs) for rank in range(self.step.replicas)])

    def _of_replica(self, rank: int, own: Tensors) -> Tensors:
        """Each replica gives its own tensors, and all get those of one, on the host."""
        if rank != self._rank:
            return messages.receive(rank, self._place)[1]
        messages.send(None, own, self._place)
        return snapshot(own)


class Replicated(Torch):
    """An eager device whose training steps are shared with the other replicas."""

    def __init__(self, settings: DeviceSettings, backend: str = "cpu") -> None:
        super().__init__(settings, type=backend)
        self.features = Torch.features | {"replicas", "randomness_switch"}

    def compile(self, step: Step, folder: Path) -> EagerExecutable:
        if step.replicas == 1:  # an evaluation, or a program of the checks
            return super().compile(step, folder)
        replica = Replica(step, self)
        replica.write_state(replica.read_state())  # another node may have made other weights
        return replica

    def join(self, mode: Mode, rank: int, store_file: Path, while_waiting: Callable[[], None]) -> None:
        join(mode, rank, store_file, self.place != HOST, while_waiting)

    def follow(self, step: Step) -> None:
        Replica(step, self).follow()

    def stop_followers(self) -> None:
        messages.send({"do": "stop"}, {}, self.place)
