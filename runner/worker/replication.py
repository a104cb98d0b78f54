"""The processes of a job with `mode.replicas`. On each node the worker starts that node's other replicas."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch

from runner.errors import JobError
from runner.host.imports import resolve
from runner.launching import WorkerProcess, start_child
from runner.protocol.job import Job


class ReplicaGroup:
    """The replicas stay in the worker's process group, so whatever ends the worker ends them."""

    def __init__(self, job: Job, replica_class: str) -> None:
        self._job = job
        self._on_this_node = job.mode.replicas // job.mode.nodes
        self._folder = Path(job.folder, "replicas")
        self._folder.mkdir(exist_ok=True)
        self.rank = job.mode.node_rank * self._on_this_node + job.local_rank
        self.device = resolve(replica_class)(job.settings, **job.device.options)
        self._peers = [self._start(number) for number in range(1, self._on_this_node)] if job.local_rank == 0 else []

    def join(self) -> None:
        self.device.open()
        torch.set_num_threads(max(torch.get_num_threads() // self._on_this_node, 1))
        self.device.join(self._job.mode, self.rank, self._folder / "store", self._require_peers)

    def leave(self) -> None:
        if self.rank == 0:
            self.device.stop_followers()
        for peer in self._peers:
            peer.wait()

    def _start(self, number: int) -> WorkerProcess:
        settings = dataclasses.replace(self._job.settings, index=(self._job.settings.index or 0) + number)
        return start_child(dataclasses.replace(self._job, settings=settings, local_rank=number), "run")

    def _require_peers(self) -> None:
        for number, peer in enumerate(self._peers, start=self.rank + 1):
            if peer.poll() is not None:
                raise JobError(f"replica {number} stopped before it had joined; the worker's log says why")
