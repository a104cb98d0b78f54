"""Evaluating the weights of a training run, on an inference step that is compiled for the same device."""

from __future__ import annotations

import dataclasses
import logging
import math
import shutil
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from runner.checks import evaluation
from runner.checks.given import Given
from runner.checks.judging import Finding
from runner.checks.parity.inference import Predicted
from runner.data import Feed
from runner.modes.checking import Checker
from runner.modes.predictions import batch_indices, check_accuracy, recording
from runner.modes.trial import Trial
from runner.protocol.events import Evaluated, Update
from runner.step import State
from runner.storage.checkpoint import Checkpoint
from runner.storage.files import atomically
from runner.storage.weights import save_weights

log = logging.getLogger(__name__)

BEST = "best.safetensors"


class Evaluator:
    """For a job that has data to evaluate on."""

    def __init__(self, trial: Trial, checker: Checker, checkpoint: Checkpoint | None) -> None:
        self._trial, self._checker = trial, checker
        self._given: Given | None = None  # for the evaluation's program
        self.history = list(checkpoint.evaluations) if checkpoint else []
        for each in self.history:
            trial.report.send(Evaluated(int(each["step"]), {name: x for name, x in each.items() if name != "step"}))
        if self.history:
            self._take_over_best_weights(Path(str(trial.job.mode.resume)).expanduser())

    def during_training(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Keeps the weights, if they are the best so far."""
        metrics, work = self._measure(weights, step), self._trial.work
        self.history.append({"step": step, **metrics})
        self._trial.report.send(Evaluated(step, metrics))
        if self._best() is self.history[-1]:
            network = work.network_with(weights)
            save_weights(self._trial.folder / BEST, network, classes=work.classes.ids if work.classes else None)
        self._trial.report.stage("run", "Training")

    def after_training(self, weights: Mapping[str, Tensor], steps: int) -> None:
        if self.history and self.history[-1]["step"] == steps:
            metrics = {name: x for name, x in self.history[-1].items() if name != "step"}
        else:
            metrics = self._measure(weights, steps)
        best = {f"best_{name}": value for name, value in self._best().items()} if self.history else {}
        self._trial.report.send(Update(metrics={**metrics, **best}))
        check_accuracy(self._trial, metrics)

    def _best(self) -> dict[str, float]:
        """By top-1 accuracy, and then by the loss."""
        finite = [each for each in self.history if math.isfinite(each["eval_loss"])] or self.history
        return max(finite, key=lambda each: (each["top1_accuracy"], -each["eval_loss"]))

    def _measure(self, weights: Mapping[str, Tensor], steps: int) -> dict[str, float]:
        trial, feed, classes = self._trial, self._trial.work.evaluation, self._trial.work.classes
        assert feed
        assert classes
        given = self._with_weights(weights, feed)
        trial.report.stage("run", "Evaluating")
        batches, scorer, inputs = feed.batches_in(1), trial.work.task.scorer(feed), feed.source().open()
        compared: list[Predicted] = []
        with recording(trial, classes) as predictions:
            outcomes = given.program.run(feed.source(), batches)
            for done, (outcome, indices) in enumerate(zip(outcomes, batch_indices(feed, batches)), start=1):
                batch = next(inputs) if scorer.reads_batch or done <= evaluation.BATCHES else {}
                if done <= evaluation.BATCHES:
                    compared.append(Predicted(batch, outcome.outputs))
                predictions.add(scorer.rows(batch, outcome.outputs, indices), outcome.outputs["logits"], None)
                trial.report.progress("Evaluating", done, batches)
        earlier = trial.checks.checks.get("evaluation")
        if not (earlier and earlier.passed is False):
            finding = self._uncompared() or evaluation.check(given, weights, compared, steps)
            notes = ["the evaluation runs in one process"] if trial.work.step.sharded else []
            trial.checks.record("evaluation", finding.noting(notes))
        metrics = scorer.metrics(predictions.metrics())
        metrics["eval_loss"] = metrics.pop("loss")
        return metrics

    def _with_weights(self, weights: Mapping[str, Tensor], feed: Feed) -> Given:
        if self._given:
            self._given.program.write_state(State(weights))
            return self._given
        batch = feed.first_batch()
        work = self._trial.work.changed(lambda side: dataclasses.replace(side.step.one_pass(batch), optimizer=None))
        program = self._trial.programs.compile_auxiliary(work.step.shared(weights), "evaluation")
        sides: dict[str, Any] = {"step": work.step, "reference": work.reference, "replacement": work.replacement}
        self._given = dataclasses.replace(self._checker.given, program=program, **sides)
        return self._given

    def _uncompared(self) -> Finding | None:
        """Randomness that cannot be switched off in training may well be absent here."""
        finding = self._checker.uncompared()
        return finding if finding and not finding.check.due else None

    def _take_over_best_weights(self, resumed: Path) -> None:
        """`resumed` is a job's folder, or its checkpoint two levels below that at most."""
        earlier = next((each / BEST for each in (resumed, *resumed.parents)[:3] if (each / BEST).is_file()), None)
        if earlier is None:
            log.warning(f"There is no {BEST} beside the checkpoint, so the best weights of its steps are not kept.")
        elif earlier.resolve() != (self._trial.folder / BEST).resolve():
            with atomically(self._trial.folder / BEST) as partial:
                shutil.copyfile(earlier, partial)
