"""What a mode is given to run."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from runner.checks.reference import Reference
from runner.data import Feed
from runner.executables.manifest import ModelFacts, Randomness
from runner.executables.model_exec import ExecutableFile
from runner.model import Model
from runner.step import State, Step
from runner.tasks.base import Classes, Task


@dataclass(frozen=True)
class Workload:
    step: Step
    feed: Feed
    steps: int
    repeat_batch: bool
    model: Model
    task: Task
    facts: ModelFacts
    classes: Classes | None  # what the columns of its `logits` stand for, if it returns them
    evaluation: Feed | None  # on which to measure accuracy after training
    start: State  # the optimizer's state and the step number that training continues from; empty for a new run
    file: ExecutableFile | None  # that holds the step's program, which is then loaded and not compiled
    has_made_up_loss: bool = False  # it serves to compare gradients, and the model need not be able to lower it

    @functools.cached_property
    def reference(self) -> Reference | None:
        return Reference(self.step) if self.step.has_code else None

    @property
    def randomness(self) -> Randomness:
        known = self.reference or (self.file and self.file.manifest)
        assert known
        return Randomness(known.is_random, known.stays_random)
