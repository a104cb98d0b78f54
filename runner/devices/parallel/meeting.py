"""How the ranks find the job and each other: through a store, which is a file or lies at `mode.rendezvous`."""

from __future__ import annotations

import ipaddress
import json
import os
import secrets
import socket
import struct
import sys
import time
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Callable, ContextManager

import torch
import torch.distributed as dist

from runner.errors import DeviceUnavailable, raising
from runner.protocol.job import Mode

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
JOIN_S = 900.0  # other nodes may start later, or have weights to download
GREETING = struct.Struct("!I32s")  # a rank's number, and the key that it has read in the store
POLL_S, GREETING_S = 0.1, 10.0


class Reception:
    """The job's side. Only a process that can read the store is taken for a rank."""

    def __init__(self, mode: Mode, folder: Path) -> None:
        self._count, self._key = mode.replicas, secrets.token_hex(16)
        with _failing_to_meet(mode):
            self._store = _open_store(mode, folder, serves=True)
            self._listener = socket.create_server((_host(mode), 0), backlog=mode.replicas)
        self._listener.settimeout(POLL_S)
        self._store.set("job", json.dumps([self._listener.getsockname()[1], self._key]))

    def admit(self, patience_s: float, while_waiting: Callable[[], None]) -> list[Connection]:
        """One connection for each rank, once all are there."""
        admitted: dict[int, Connection] = {}
        deadline = time.monotonic() + JOIN_S
        while len(admitted) < self._count:
            while_waiting()
            if time.monotonic() > deadline:
                raise DeviceUnavailable(f"only {len(admitted)} of {self._count} replicas came within {JOIN_S:g} s")
            with suppress(OSError, struct.error), self._listener.accept()[0] as peer:
                peer.settimeout(GREETING_S)
                rank, key = GREETING.unpack(peer.recv(GREETING.size, socket.MSG_WAITALL))
                if not secrets.compare_digest(key, self._key.encode()):
                    continue
                if rank in admitted or rank >= self._count:
                    raise DeviceUnavailable("the nodes differ in mode.replicas, or two have the same mode.node_rank")
                admitted[rank] = _connection(peer, patience_s)
        self._listener.close()
        return [admitted[rank] for rank in range(self._count)]

    def close(self) -> None:
        self._listener.close()
        del self._store  # which frees its port


def connect(mode: Mode, rank: int, folder: Path) -> tuple[Connection, dist.Store]:
    """A rank's side."""
    with _failing_to_meet(mode):
        store = _open_store(mode, folder, serves=False)
        port, key = json.loads(store.get("job"))
        peer = socket.create_connection((_host(mode), port))
        peer.sendall(GREETING.pack(rank, key.encode()))
    return _connection(peer), store


def form_group(mode: Mode, rank: int, store: dist.Store, place: torch.device, patience_s: float) -> None:
    """torch's default process group. A collective fails if a rank has not reached it after `patience_s`."""
    if mode.nodes == 1 or ipaddress.ip_address(socket.gethostbyname(_host(mode))).is_loopback:
        for library in ("GLOO", "NCCL"):  # which would listen on the machine's network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", LOOPBACK)
    backend = {"cpu": "gloo", "cuda": "nccl"}.get(place.type) or dist.get_default_backend_for_device(place)
    limit = timedelta(seconds=patience_s)
    dist.init_process_group(backend, store=store, rank=rank, world_size=mode.replicas, timeout=limit)


def _failing_to_meet(mode: Mode) -> ContextManager[None]:
    where = f" at {mode.rendezvous}" if mode.rendezvous else ""
    return raising(DeviceUnavailable, f"the replicas cannot meet{where}", OSError, RuntimeError)


def _host(mode: Mode) -> str:
    return mode.rendezvous.rpartition(":")[0] if mode.rendezvous else "127.0.0.1"


def _open_store(mode: Mode, folder: Path, *, serves: bool) -> dist.Store:
    if mode.rendezvous is None:
        return dist.FileStore(str(folder / "store"), -1)
    address = _host(mode), int(mode.rendezvous.rpartition(":")[2])
    # Left to itself the store would listen on every interface.
    listener = socket.create_server(address).detach() if serves else None
    limit = timedelta(seconds=JOIN_S)
    return dist.TCPStore(*address, is_master=serves, timeout=limit, wait_for_workers=False, master_listen_fd=listener)


def _connection(peer: socket.socket, patience_s: float = 0.0) -> Connection:
    """Given `patience_s`, a transfer that stalls for so long fails."""
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(patience_s), 0))
    return Connection(peer.detach())
