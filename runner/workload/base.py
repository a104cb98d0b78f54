"""What a mode is given to run."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.checks.replacement import draws_otherwise
from runner.data import Feed
from runner.executables.manifest import ModelFacts, Randomness
from runner.executables.model_exec import ExecutableFile
from runner.model import Model
from runner.reference import Reference
from runner.reference.weight_map import WeightMap
from runner.step import State, Step, Tensors
from runner.tasks.base import Classes, Task

NEW_RUN = State({})


@dataclass(frozen=True)
class Original:
    """What the reference runs, where the device is given a replacement."""

    built: Step  # with its own weights
    followed: Step  # with those of the replacement
    weights: WeightMap
    left_out: Sequence[str] = ()  # the outputs that a fused loss does not return


@dataclass(frozen=True)
class Workload:
    step: Step  # the device's side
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
    original: Original | None = None
    replacement: Reference | None = None  # given `original`: `step` in eager PyTorch, once the device is open
    unquantized: Step | None = None  # the float model, to measure what a format costs
    other_samples: Mapping[str, Tensors] = field(default_factory=dict)  # of further shapes, by their titles

    @functools.cached_property
    def reference(self) -> Reference:
        """It can run only if the step has code."""
        return Reference(self.original.followed if self.original else self.step, self.place)

    @functools.cached_property
    def in_float(self) -> Reference:
        """The model before any quantization of ours."""
        return Reference(self.unquantized, self.place) if self.unquantized else self.reference

    @functools.cached_property
    def randomness(self) -> Randomness:
        known = self.file.manifest if self.file and not self.step.has_code else self.reference
        differs = bool(self.replacement and draws_otherwise(self.reference, self.replacement))
        return Randomness(known.is_random, known.stays_random or differs)

    def changed(self, change: Callable[[Reference], Step]) -> Workload:
        """With other steps, which `change` derives from each side."""
        work = dataclasses.replace(self, unquantized=self.unquantized and change(Reference(self.unquantized)))
        if self.original:
            original = dataclasses.replace(self.original, followed=change(Reference(self.original.followed)))
            work = dataclasses.replace(work, original=original)
        if not self.replacement:
            return dataclasses.replace(work, step=change(Reference(self.step)))
        replacement = dataclasses.replace(self.replacement, step=change(self.replacement))
        return dataclasses.replace(work, step=replacement.step, replacement=replacement)

    def at(self, sample: Tensors) -> Workload:
        """With another sample on each side."""
        return self.changed(lambda side: dataclasses.replace(side.step, sample=sample))

    def network_with(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """The model as it was built, with weights from the device. So they load without the transform."""
        if not self.original:
            return self.step.shared(weights).model
        all_weights = {**self.step.weights(), **weights}
        return self.original.built.shared(self.original.weights.original_weights(all_weights)).model
