"""The processes that train, as the job sees them. It gives all the same order, and waits for their answers.

The job's own process is no rank. So its reference sees no process group, and it can tell which rank has died or hangs.
"""

from __future__ import annotations

import dataclasses
import math
import re
import signal
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from runner import errors
from runner.devices.parallel import messages
from runner.devices.parallel.meeting import JOIN_S, POLL_S, Reception
from runner.devices.parallel.messages import Message
from runner.errors import JobError, RankFailed, listing
from runner.launching import WorkerProcess, start_child
from runner.origins import is_user_code
from runner.protocol.job import Job
from runner.storage.files import scratch_folder

GRACE_S = 5.0  # after one rank's error, for the others to report theirs
STACK_S = 1.0  # for a rank to write where it is
SHIPPED = "step.pickle"  # in the ranks' folder, if they cannot build the step from the config
_KINDS = {kind.__name__: kind for kind in (errors.InvalidInput, errors.DeviceUnavailable)}


class LocalRanks:
    """Those of this node. They stay in the worker's process group, so whatever ends the worker ends them."""

    def __init__(self, job: Job, shipped: bytes | None = None) -> None:
        self._stack = ExitStack()
        self.folder = self._stack.enter_context(scratch_folder(job.folder))
        if shipped:
            (self.folder / SHIPPED).write_bytes(shipped)
        count = job.mode.replicas // job.mode.nodes
        self.processes: dict[int, WorkerProcess] = {}
        for number in range(count):
            process = start_child(dataclasses.replace(job, folder=str(self.folder), local_rank=number), "rank")
            self._stack.callback(process.wait)
            self._stack.callback(process.kill)
            self.processes[job.mode.node_rank * count + number] = process

    def death(self, rank: int) -> RankFailed:
        process = self.processes.get(rank)
        if process is None or not process.has_ended(within=GRACE_S):
            return RankFailed(f"the connection to rank {rank} is lost; the worker's log on its node says why")
        if process.returncode >= 0:
            return RankFailed(f"rank {rank} exited with status {process.returncode}; the worker's log says why")
        name = signal.Signals(-process.returncode).name
        hint = ", which often means that memory ran out" if name == "SIGKILL" else "; the worker's log has its stack"
        return RankFailed(f"rank {rank} was killed by {name}{hint}")

    def require_alive(self) -> None:
        for rank, process in self.processes.items():
            if process.has_ended():
                raise self.death(rank)

    def wait(self) -> None:
        """Until the job has dismissed them all."""
        while True:
            statuses = {rank: process.poll() for rank, process in self.processes.items()}
            if failed := [rank for rank, status in statuses.items() if status]:
                raise self.death(failed[0])
            if None not in statuses.values():
                return
            time.sleep(POLL_S)

    def where(self, rank: int) -> str | None:
        """The line of the user's code that a rank is in."""
        if rank not in self.processes:
            return None
        self.processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(STACK_S)
        main_thread = stack_file(self.folder, rank).read_text().rpartition("most recent call first")[2]
        frames = re.findall(r'File "(.+?)", line (\d+)', main_thread)
        return next((f"{file}:{line}" for file, line in frames if is_user_code(file)), None)

    def close(self) -> None:
        self._stack.close()


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.stack"


class Ranks:
    def __init__(self, job: Job, shipped: bytes | None = None) -> None:
        """Starts them, so that they load their model while the job loads its own."""
        self.count, self._patience_s = job.mode.replicas, job.patience_s
        self._connections: list[Connection] = []
        self._failure: JobError | None = None  # after which the ranks are out of step, and gone
        with ExitStack() as stack:
            self._local = LocalRanks(job, shipped)
            stack.callback(self._local.close)
            self._reception = Reception(job.mode, self._local.folder)
            stack.callback(self._reception.close)
            self._stack = stack.pop_all()

    def join(self) -> None:
        self._connections = self._reception.admit(self._patience_s, self._local.require_alive)
        for connection in self._connections:
            self._stack.callback(connection.close)
        self.ask("load", patience_s=JOIN_S)
        self.ask("form_group")

    def ask(
        self, order: str, tensors: Mapping[str, Tensor] | None = None, *, patience_s: float = 0.0, **fields: Any
    ) -> list[Message]:
        """Each rank's answer. They can go on after an error that all have raised alike, and after no other."""
        if self._failure:
            raise self._failure
        encoded, patience_s = messages.encode({"order": order, **fields}, tensors or {}), patience_s or self._patience_s
        self._failure = RankFailed("the ranks were interrupted")
        try:
            answers = self._exchange(encoded, patience_s)
            self._require_in_step(answers, patience_s)
        except JobError as error:
            self._failure = error
            self._stack.close()
            raise
        self._failure = None
        if "error" in answers[0].fields:
            raise _error(answers[0])
        return [answers[rank] for rank in range(self.count)]

    def close(self) -> None:
        if self._connections and not self._failure:
            with suppress(JobError):
                self.ask("leave")
        self._failure = self._failure or RankFailed("the ranks have ended")
        self._stack.close()

    def _exchange(self, encoded: tuple[bytes, bytes], patience_s: float) -> dict[int, Message]:
        """The answers in the order of their arrival. The first may take any time, and the others must follow it."""
        silent, deadline = dict(enumerate(self._connections)), math.inf
        answers: dict[int, Message] = {}
        try:
            for rank in silent:
                messages.send(silent[rank], encoded)
            while silent and (ready := wait(silent.values(), _seconds_until(deadline))):
                rank = self._connections.index(ready[0])  # type: ignore[arg-type]
                answers[rank] = answer = messages.receive(silent.pop(rank))
                deadline = min(deadline, time.monotonic() + (GRACE_S if "error" in answer.fields else patience_s))
        except BlockingIOError as error:
            raise self._hanging([rank], patience_s) from error
        except (EOFError, OSError) as error:
            raise self._local.death(rank) from error
        return answers

    def _require_in_step(self, answers: dict[int, Message], patience_s: float) -> None:
        failed = {rank: each for rank, each in answers.items() if "error" in each.fields}
        waited = [rank for rank, each in failed.items() if each.fields["timed_out"]]
        if not waited and len(failed) == self.count and len({each.fields["error"] for each in failed.values()}) == 1:
            return
        if own := [rank for rank in failed if rank not in waited]:
            raise _error(failed[own[0]], own[0])
        if silent := [rank for rank in range(self.count) if rank not in answers]:
            raise self._hanging(silent, patience_s)
        if waited:
            raise RankFailed(
                f"rank {listing(waited)} waited {patience_s:g} s in a collective that not all ranks have called. "
                "They must call the same ones, in the same order"
            )

    def _hanging(self, ranks: list[int], patience_s: float) -> RankFailed:
        line = self._local.where(ranks[0])
        where = f" at {line}" if line else ""
        return RankFailed(f"rank {listing(ranks)} hangs{where}; the others have waited for {patience_s:g} s")


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


def _error(answer: Message, rank: int | None = None) -> JobError:
    """Without `rank`, all have given this answer."""
    kind, text = _KINDS.get(answer.fields["kind"]), answer.fields["error"]
    if rank is None:
        return kind(text) if kind else errors.EveryRankFails(f"every rank fails: {text}")
    return (kind if kind is errors.DeviceUnavailable else RankFailed)(f"rank {rank} fails: {text}")
