"""The top-5 for each input or masked word, beside the reference's, and its accuracy."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from runner.checks import learning
from runner.checks.parity.inference import TOP
from runner.data import Feed
from runner.errors import printable
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.storage.files import csv_writer, spreadsheet_cell
from runner.tasks.base import Classes, ScoredRow
from runner.tasks.classification import REGRESSION, loss_of, scores_of

KEPT_IN_RESULT = 1000
_GUESS = ("index", "label", "probability")
COLUMNS = ["input", "target", "rank", *_GUESS, *(f"reference_{column}" for column in _GUESS)]


class Predictions:
    def __init__(self, classes: Classes, problem_type: str | None, writer: Any) -> None:
        self._classes, self._problem_type, self._writer = classes, problem_type, writer
        self.kept: list[dict[str, Any]] = []
        self._count = 0
        self._sums = {"top1_accuracy": 0.0, "top5_accuracy": 0.0, "loss": 0.0}

    def add(self, rows: Sequence[ScoredRow], logits: Tensor, reference_logits: Tensor | None) -> None:
        for row, name, target in rows:
            top5 = self._top(logits[row])
            reference_top5 = None if reference_logits is None else self._top(reference_logits[row])
            if len(self.kept) < KEPT_IN_RESULT:
                self.kept.append({"input": name, "target": target, "top5": top5, "reference_top5": reference_top5})
            for rank, entry in enumerate(top5):
                beside = _cells(reference_top5[rank]) if reference_top5 else [None] * len(_GUESS)
                self._writer.writerow(map(spreadsheet_cell, [name, target, rank + 1, *_cells(entry), *beside]))
            if target is not None:
                self._count += 1
                self._sums["top1_accuracy"] += top5[0]["index"] == target
                self._sums["top5_accuracy"] += any(entry["index"] == target for entry in top5)
                loss = loss_of(logits[row][None].float(), torch.tensor([target]), self._problem_type)
                self._sums["loss"] += float(loss)

    def metrics(self) -> dict[str, float]:
        return {name: total / self._count for name, total in self._sums.items()} if self._count else {}

    def _top(self, logits: Tensor) -> list[dict[str, Any]]:
        indices = logits.topk(min(TOP, len(logits))).indices
        scores = scores_of(logits.float(), self._problem_type)[indices]
        field = "score" if self._problem_type == REGRESSION else "probability"
        return [
            {"index": index, "label": printable(self._classes.labels[index]), "probability": None, field: score}
            for index, score in zip(indices.tolist(), scores.tolist())
        ]


def _cells(guess: dict[str, Any]) -> list[Any]:
    return [guess["index"], guess["label"], guess.get("score", guess["probability"])]


@contextmanager
def recording(trial: Trial, classes: Classes) -> Iterator[Predictions]:
    """Stream predictions into predictions.csv, and put the first of them into the result."""
    with csv_writer(trial.folder / "predictions.csv", COLUMNS) as writer:
        yield (predictions := Predictions(classes, trial.work.task.inputs.problem_type, writer))
    trial.report.send(Update(predictions=predictions.kept))


def check_accuracy(trial: Trial, metrics: dict[str, float]) -> None:
    if trial.job.mode.min_accuracy is not None:
        trial.checks.record("accuracy", learning.accuracy(metrics["top1_accuracy"], trial.job.mode.min_accuracy))


def batch_indices(feed: Feed, batches: int) -> Iterator[range]:
    """The examples in each batch of an unshuffled feed. The rest of the last batch is padding."""
    examples = range(len(feed.dataset))
    return (examples[number * feed.batch_size :][: feed.batch_size] for number in range(batches))
