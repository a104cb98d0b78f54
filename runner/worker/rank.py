"""A rank: a process that carries out the orders of its job, until that job leaves or is gone."""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import importlib
import logging
import os
import pickle
import queue
import signal
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from runner.checks.sharding.instruments import GivenGradients, Recorder
from runner.devices.deterministic import without_randomness
from runner.devices.parallel import layout as layouts
from runner.devices.parallel import meeting, messages, plans
from runner.devices.parallel.messages import Message
from runner.devices.parallel.program import RankProgram
from runner.devices.parallel.rank_step import RankStep, planned
from runner.devices.parallel.ranks import SHIPPED, stack_file
from runner.devices.pytorch import Torch, places
from runner.errors import DeviceUnavailable, InvalidInput, describe, raising
from runner.host.imports import instantiate, resolve
from runner.host.seeding import seeded
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.protocol.optimizer import Optimizer, Schedule
from runner.step import Step, Tensors, assign
from runner.workload import prepare

log = logging.getLogger(__name__)

DONE = Message({}, {})
OF_A_RANK = ("load", "form_group", "lay_out", "begin", "assign", "compile", "taps", "close", "leave")
OF_A_PROGRAM = ("call", "keys", "read", "write", "fingerprints", "profile")


def serve(job: Job, report: Reporter) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):  # the job needs its ranks to save a checkpoint
        signal.signal(number, signal.SIG_IGN)
    rank = Rank(job, report)
    threading.Thread(target=_listen, args=(rank.connection, rank.orders), daemon=True).start()
    with stack_file(Path(job.folder), rank.number).open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack)
        while True:
            fields, tensors = rank.orders.get()
            order = fields.pop("order")
            messages.send(rank.connection, _answer(rank, order, tensors, fields))
            if order == "leave":
                os._exit(0)  # torch's own way out can wait for ranks that have left


def _listen(connection: Connection, orders: queue.Queue[Message]) -> None:
    """In a thread, so that even a rank that hangs ends with its job."""
    try:
        while True:
            orders.put(order := messages.receive(connection))
            if order.fields.get("order") == "leave":
                return
    except Exception as error:
        log.error("This rank has lost its job: %s", describe(error))
        os._exit(1)


def _answer(rank: Rank, order: str, tensors: Tensors, fields: dict[str, Any]) -> tuple[bytes, bytes]:
    try:
        if order in OF_A_PROGRAM:
            return messages.encode(*getattr(rank.programs[fields.pop("program")], order)(tensors, **fields))
        assert order in OF_A_RANK
        return messages.encode(*getattr(rank, order)(tensors, **fields))
    except (Exception, SystemExit) as error:
        log.exception("Rank %d fails", rank.number)
        timed_out = any(words in str(error) for words in ("Timed out waiting", "Operation timed out"))  # gloo's
        return messages.encode({"error": describe(error), "kind": type(error).__name__, "timed_out": timed_out}, {})


class Rank:
    """Each public method answers the order of its name."""

    def __init__(self, job: Job, report: Reporter) -> None:
        self._job, self._report, self._folder = job, report, Path(job.folder)
        self._on_this_node = job.mode.replicas // job.mode.nodes
        self.number = job.mode.node_rank * self._on_this_node + job.local_rank
        self.connection, self._store = meeting.connect(job.mode, self.number, self._folder)
        self.orders: queue.Queue[Message] = queue.Queue()
        self.programs: dict[int, RankProgram] = {}
        self._recorders: dict[int, Recorder] = {}

    def load(self, _: Tensors) -> Message:
        job = self._job
        threads = max((job.settings.threads or torch.get_num_threads()) // self._on_this_node, 1)
        settings = dataclasses.replace(job.settings, index=(job.settings.index or 0) + job.local_rank, threads=threads)
        self._device = instantiate(job.device, Torch, settings, missing_package=DeviceUnavailable)
        self._device.open()
        if (self._folder / SHIPPED).exists():  # the job on this machine has written it, into a folder of its own
            self._step, self._plan = pickle.loads((self._folder / SHIPPED).read_bytes())
        else:
            self._step, self._plan = prepare(job, self._report, self._device.lacks_dtypes).step, job.mode.parallel
        self._patched = self._step.patches.applied()  # for good, since no reference runs here
        self._patched.__enter__()
        return DONE

    def form_group(self, _: Tensors) -> Message:
        meeting.form_group(self._job.mode, self.number, self._store, self._device.place, self._job.patience_s)
        return DONE

    def lay_out(self, _: Tensors) -> Message:
        self._survey = layouts.survey(self._step, self._device.place)
        own = self._planned(self._step.copy())
        communicates = self._survey.communicates or layouts.has_joint_norm(own.planned)
        first = layouts.first_with_same_rows(own.planned)
        return Message({"first_with_same_rows": first, "communicates": communicates}, {})

    def begin(self, sample: Tensors, program: int, optimizer: Any, schedule: Any, **fields: Any) -> Message:
        """Starts a program. `assign` then gives it its weights, and `compile` ends it."""
        step = (without_randomness(self._step) if fields["is_deterministic"] else self._step).copy()
        spec = Optimizer(**optimizer)
        if spec.is_custom and step.optimizer:
            spec = dataclasses.replace(spec, factory=step.optimizer.factory, args=step.optimizer.args)
        update: dict[str, Any] = {"optimizer": spec, "schedule": Schedule(**schedule)}
        self._begun = dataclasses.replace(step, sample=sample, **update, **fields)
        return DONE

    def assign(self, weights: Tensors, program: int) -> Message:
        assign(self._begun.weights(), weights)
        return DONE

    def compile(
        self, _: Tensors, program: int, layout: Any, taps: Any = None, takes_gradients: bool = False
    ) -> Message:
        step = vars(self).pop("_begun")
        recorder = Recorder(step, taps, self._device.place) if taps else None  # before the plan renames any module
        first_names, own = step.first_names(), self._planned(step)
        if recorder:
            own.module.zeros, self._recorders[program] = recorder.zeros, recorder
        if takes_gradients:
            own = GivenGradients.of(own, first_names, self._device.place)
        whole = dataclasses.replace(step, module=nn.Identity())
        self.programs[program] = RankProgram(whole, own, layouts.Layout(**layout), self.number, self._ask)
        return self.programs[program].compile(self._device, self._folder)

    def taps(self, batch: Tensors, program: int, number: int, rate: float) -> Message:
        """Those of one step."""
        self._recorders[program].clear()
        self.programs[program].call(batch, number, rate, randomness=True)
        return Message({}, self._recorders[program].tensors())

    def close(self, _: Tensors, program: int) -> Message:
        self.programs.pop(program).executable.close()
        self._recorders.pop(program, None)
        return DONE

    def leave(self, _: Tensors) -> Message:
        return DONE

    def _ask(self, answer: Message) -> Message:
        messages.send(self.connection, messages.encode(*answer))
        return self.orders.get()

    def _planned(self, step: Step) -> RankStep:
        places.move(step.module, self._device.place)
        with seeded(step.seed), raising(InvalidInput, "mode.parallel fails on this model"):
            return planned(step, self._apply_plan)

    def _apply_plan(self, model: nn.Module) -> nn.Module | None:
        if self._plan in (None, "ddp"):
            return plans.ddp(model, is_reentrant=self._survey.is_reentrant)
        plan = plans.BUILT_IN.get(self._plan, self._plan)
        return (resolve(plan) if isinstance(plan, str) else plan)(model, self._mesh)

    @functools.cached_property
    def _mesh(self) -> Any:
        meshes = importlib.import_module("torch.distributed.device_mesh")
        return meshes.init_device_mesh(self._device.place.type, (dist.get_world_size(),))
