"""What a job reports about a quantized model: the check of its quantizer, its size, and what the format costs."""

from __future__ import annotations

import csv
import io
from typing import Any, Sequence

import torch

from runner.checks import quantizer
from runner.checks.cost import OutputCost, layer_errors
from runner.checks.greedy import Run
from runner.modes.predictions import Predictions
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.quantization.layers import quantized_layers, size_in_bytes
from runner.reference import ReferenceState
from runner.step import Tensors, snapshot
from runner.tasks.generation import prompt_tokens


def check_quantizer(trial: Trial) -> None:
    """Also reports the size of any model, so that a sweep can set it beside the quantized ones."""
    work = trial.work
    if not work.step.has_code:
        return
    size = work.step.graph.ByteSize() if work.step.graph else size_in_bytes(work.step.model)
    trial.report.send(Update(metrics={"weights_mb": size / 1e6}))
    if any(quantized_layers(model := work.reference.step.model)):
        in_float = work.unquantized.model if work.unquantized else None
        trial.checks.record("quantizer", quantizer.check(model, in_float))


class Cost:
    """It is shown the device's outputs, and runs the float model on the same inputs."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._outputs, work = trial, OutputCost(), trial.work
        self._scorer = work.task.scorer(work.feed)
        unread = csv.writer(_Nowhere())
        self._predictions = work.classes and Predictions(work.classes, work.task.inputs.problem_type, unread)

    def add_batch(self, batch: Tensors, outputs: Tensors, indices: Sequence[int]) -> None:
        """`indices` are the batch's examples, without those that only fill it."""
        in_float = snapshot(self._trial.work.in_float.run(ReferenceState({}), batch).outputs)
        rows = self._scorer.rows(batch, in_float, indices)
        if self._predictions:
            self._predictions.add(rows, in_float["logits"], None)
            used = _used_rows(batch, len(indices), len(in_float["logits"]))
            outputs, in_float = ({"logits": side["logits"][used]} for side in (outputs, in_float))
        self._outputs.add(outputs, in_float)

    def add_text(self, run: Run) -> None:
        """The float model is given the device's tokens."""
        reference = self._trial.work.in_float
        prefill: Any = (own := reference.copy()).module
        prefill.forward = lambda tokens: prefill.alone(tokens, len(run.logits))
        for row, tokens in enumerate(run.tokens):
            text = torch.cat([prompt_tokens(run.prompts, row), tokens[:-1]])
            logits = torch.stack([each[row] for each in run.logits])
            self._outputs.add({"logits": logits}, reference.call(own, {"tokens": text}))

    def report(self) -> None:
        work, report = self._trial.work, self._trial.report
        report.progress("Comparing each layer with the float model's")
        layers = layer_errors(work.reference, work.in_float)
        report.send(Update(quantization={**self._outputs.fields(), "layers": layers}))
        scores = self._scorer.metrics(self._predictions.metrics()) if self._predictions else {}
        metrics = {**scores, "weights_mb": size_in_bytes(work.in_float.step.model) / 1e6}
        report.send(Update(metrics={f"float_{name}": value for name, value in metrics.items()}))


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def _used_rows(batch: Tensors, examples: int, rows: int) -> torch.Tensor:
    """Of `logits`, which may have one for each token."""
    size = len(next(iter(batch.values())))
    used = torch.arange(rows) < rows * examples // size
    mask = batch.get("attention_mask")
    is_by_token = mask is not None and mask.numel() == rows and "decoder_input_ids" not in batch
    return used & mask.flatten().bool() if mask is not None and is_by_token else used
