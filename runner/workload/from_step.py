"""Building a Workload around a step that is ready, whose sample is all its data."""

from __future__ import annotations

import dataclasses

from runner.executables.manifest import ModelFacts
from runner.model import InputSpec
from runner.protocol.job import Job
from runner.reference import find_place
from runner.step import Step
from runner.tasks.base import Task
from runner.workload import feeds
from runner.workload.base import Workload


def from_step(job: Job, step: Step) -> Workload:
    inputs = InputSpec(batch=step.sample)
    feed = feeds.open_feed(job, inputs, step.training)
    steps = feeds.count_steps(job, feed, repeat_batch=True)
    step = dataclasses.replace(step, schedule=job.optimizer.rates(steps))
    facts, place = ModelFacts(type(step.model).__name__), find_place(job.reference_device)
    return Workload(step, place, feed, steps, repeat_batch=True, task=Task(inputs), facts=facts)
