"""The ranks of `runner.check`. They have no config to build the caller's module from, so they get a pickle of it."""

from __future__ import annotations

import dataclasses
import sys
from contextlib import AbstractContextManager, nullcontext

import cloudpickle

from runner.devices.base import Device
from runner.devices.parallel import needs_ranks, on_ranks
from runner.errors import InvalidInput, raising
from runner.protocol.job import Job, Mode
from runner.step import Step


def with_replicas(mode: Mode, replicas: object, plan: object) -> Mode:
    if not (isinstance(replicas, int) and replicas > 0):
        raise InvalidInput("replicas must be a positive integer")
    if not (plan is None or isinstance(plan, str) or callable(plan)):
        raise InvalidInput("parallel must be ddp, fsdp, tp, a function or its dotted path")
    if (replicas > 1 or plan) and not mode.trains:
        raise InvalidInput("replicas and parallel are for a training step; give an optimizer")
    name = f"{plan.__module__}.{getattr(plan, '__name__', 'plan')}" if callable(plan) else plan
    mode = dataclasses.replace(mode, replicas=replicas, parallel=name)
    if problem := mode.problem_with_plan():
        raise InvalidInput(problem.replace("mode.", ""))
    return mode


def with_ranks(job: Job, device: Device, step: Step, plan: object) -> AbstractContextManager[Device]:
    if not needs_ranks(job, device):
        return nullcontext(device)
    if step.patches:
        raise InvalidInput("the transform patches a library, which ranks can repeat only from the command line")
    with raising(InvalidInput, "the module and the plan cannot be pickled for the ranks"):
        shipped = cloudpickle.dumps((step, plan))
    return on_ranks(dataclasses.replace(job, import_paths=list(sys.path)), device, shipped)
