"""What a mode is given to run."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from runner.data import Feed
from runner.executables.manifest import ModelFacts, Randomness
from runner.executables.model_exec import ExecutableFile
from runner.model import Model
from runner.reference import Reference
from runner.step import State, Step
from runner.tasks.base import Classes, Task

NEW_RUN = State({})


@dataclass(frozen=True)
class Workload:
    step: Step
    place: torch.device  # of the reference
    feed: Feed
    steps: int
    repeat_batch: bool
    task: Task
    facts: ModelFacts
    model: Model | None = None
    classes: Classes | None = None  # what the columns of its `logits` stand for, if it returns them
    evaluation: Feed | None = None  # on which to measure accuracy after training
    start: State = NEW_RUN  # the optimizer's state and the step number that training continues from
    file: ExecutableFile | None = None  # that holds the step's program, which is then loaded and not compiled
    has_made_up_loss: bool = False  # it serves to compare gradients, and the model need not be able to lower it

    @functools.cached_property
    def reference(self) -> Reference:
        """It can run only if the step has code."""
        return Reference(self.step, self.place)

    @property
    def randomness(self) -> Randomness:
        known = self.file.manifest if self.file and not self.step.has_code else self.reference
        return Randomness(known.is_random, known.stays_random)
