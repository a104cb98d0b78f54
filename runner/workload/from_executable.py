"""Building a Workload around an executable file, which fixes the program, the head and the training state."""

from __future__ import annotations

import logging
from typing import Collection

import torch
from torch import nn

from runner.data import Feed
from runner.errors import InvalidInput
from runner.executables.manifest import ModelFacts, reading_manifest
from runner.executables.model_exec import ExecutableFile
from runner.model import InputSpec, Model, TextSpec, TokenSpec
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.protocol.result import Provenance
from runner.step import State, Step, Tensors
from runner.storage.weights import WeightsFile
from runner.tasks.base import Classes, Task
from runner.tasks.classification import classes_of_head
from runner.workload.from_model import FromModel, Head

log = logging.getLogger(__name__)


class FromExecutable(FromModel):
    """For a job that also names the model. Its code gives the reference."""

    file: ExecutableFile

    def __init__(self, job: Job, report: Reporter, lacking: Collection[torch.dtype], file: ExecutableFile) -> None:
        compiled_for = {getattr(torch, spec.dtype) for spec in file.manifest.weights.values()}
        super().__init__(job, report, set(lacking) - compiled_for)
        self.file, self._stored = file, file.manifest.model

    def default_weights(self) -> WeightsFile | None:
        return self.file.weights() if self.file.manifest.has_weights else None

    def head(self, model: Model, feed: Feed, checkpoint: WeightsFile | None) -> Head:
        return Head(self._stored.num_classes, (checkpoint and checkpoint.classes) or self._stored.class_ids, False)

    def start(self) -> State:
        """Other weights start with a fresh optimizer."""
        return State({}) if self.job.weights.checkpoint else self.file.optimizer_state

    def facts(self, step: Step, *_: object) -> ModelFacts:
        self.file.require_fit(step)
        versions = self.file.manifest.device.versions
        self.report.provenance(Provenance(executable={"path": str(self.file.path), **versions}))
        return self._stored


class FromExecutableWithoutCode(FromExecutable):
    """For a job without the model's code. Its module holds the tensors, and cannot be called."""

    def model(self) -> Model:
        return _StoredModel(self.file)

    def default_weights(self) -> WeightsFile:
        return self.file.weights()

    def with_fp8(self, network: nn.Module) -> nn.Module:
        return network

    def step(self, task: Task, model: nn.Module, batch: Tensors, ids: list[str] | None) -> tuple[Step, Classes | None]:
        step, stored = self.file.step(batch, model), self._stored
        if not (stored.class_ids and stored.labels):
            return step, None
        if ids == stored.class_ids:
            return step, Classes(stored.class_ids, stored.labels)
        return step, classes_of_head(len(stored.class_ids), ids)

    def evaluation(self, model: Model, feed: Feed, classes: Classes) -> None:
        advice = "name the model with model=, or run an executable for inference with the trained weights"
        if self.job.mode.min_accuracy is not None:
            raise InvalidInput(f"mode.min_accuracy needs a program for inference, which this file is not: {advice}")
        log.warning(f"There is no evaluation after training: {advice}.")


class _StoredModel(Model):
    def __init__(self, file: ExecutableFile) -> None:
        self._file, facts = file, file.manifest.model
        with reading_manifest(file.path):
            if facts.input_shape is None:
                self.inputs = InputSpec(batch={key: x.clone() for key, x in file.sample.items()}, task=facts.task)
            else:
                text = TextSpec(**facts.text) if facts.text else None
                # A file never chooses which code runs.
                tokens = TokenSpec(**{**facts.tokens, "trust_remote_code": False}) if facts.tokens else None
                self.inputs = InputSpec(
                    tuple(facts.input_shape),
                    facts.preprocessing,
                    text=text,
                    task=facts.task,
                    tokens=tokens,
                    problem_type=facts.problem_type,
                )

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        return self._file.model()
