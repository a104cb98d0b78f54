"""Run the model over the data beside the reference, then time it alone."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Iterator

from runner.checks import end_of_run
from runner.checks.parity import inference
from runner.checks.parity.inference import Predicted
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import listing
from runner.modes.checking import Checker, check_replacement
from runner.modes.predictions import Predictions, batch_indices, check_accuracy, recording
from runner.modes.quantization import Cost, check_quantizer
from runner.modes.saving import after_run
from runner.modes.timing import WARMUP_STEPS, record_step_times, time_both
from runner.modes.trial import Trial
from runner.protocol.events import Reporter, Update
from runner.protocol.result import Check
from runner.step import Tensors
from runner.workload.base import Workload

TIMED_STEPS = 10


def infer(trial: Trial) -> None:
    work, executable = trial.work, trial.compile_step()
    checker = Checker(trial, executable)
    checker.prepare()
    check_replacement(trial)
    check_quantizer(trial)
    cost = Cost(trial) if work.unquantized else None
    program, uncompared = checker.given.program, checker.uncompared()
    trial.report.stage("run", "Predicting")
    with recording(trial, work.classes) if work.classes else nullcontext() as predictions:
        scores = _Scores(work, predictions, cost)
        batches = scores.predict(program, trial.report, needs_batches=bool(cost) or not uncompared)
        if uncompared:
            for each in batches:
                scores.add(each, each.outputs if trial.is_own_reference else {})
        else:
            parity = inference.check(checker.given, batches, scores.add)
    trial.checks.reach("ran")
    trial.report.send(Update(metrics=(metrics := scores.metrics())))
    if cost:
        cost.report()
    trial.checks.record("no_nan", scores.no_nan())
    if uncompared:
        trial.checks.record("parity", uncompared)
    else:
        checker.record("parity", parity)
    if work.classes:
        trial.checks.record("top5", uncompared or parity.top5)
    check_accuracy(trial, metrics)
    checker.check_shapes()
    checker.check_isolated()
    is_warm = checker.check_repeatable() is not None and program is executable
    # On one batch in memory, with no decoder competing for the cores.
    steps, warmup = work.steps if work.repeat_batch else TIMED_STEPS, 0 if is_warm else WARMUP_STEPS
    timed = end_of_run.TimedOutputs()
    record_step_times(trial, time_both(trial, executable, steps, warmup, timed.add), warmup=warmup)
    checker.check_end_of_run(lambda given: end_of_run.timed_steps(given, timed))
    after_run(trial, executable)


class _Scores:
    """Of one pass over the data."""

    def __init__(self, work: Workload, predictions: Predictions | None, cost: Cost | None) -> None:
        self._work, self._predictions, self._scorer = work, predictions, work.task.scorer(work.feed)
        self._cost = cost
        self._losses: list[float] = []
        self._seconds = 0.0
        self._with_nan: set[str] = set()
        self._with_nan_in_eager: set[str] = set()

    def predict(self, program: Executable, report: Reporter, *, needs_batches: bool) -> Iterator[Predicted]:
        work, feed, started = self._work, self._work.feed, time.perf_counter()
        count = feed.batches_in(1) if work.repeat_batch else min(work.steps, feed.batches_in(1))
        source = feed.source() if count > 1 else BatchSource.repeating(work.step.sample)
        inputs = source.open()  # a second reading, since the device may do its own elsewhere
        outcomes = program.run(source, count, randomness=False)
        for done, (outcome, indices) in enumerate(zip(outcomes, batch_indices(feed, count)), start=1):
            batch = next(inputs) if needs_batches or self._scorer.reads_batch else {}
            rows = self._scorer.rows(batch, outcome.outputs, indices)
            if self._cost:
                self._cost.add_batch(batch, outcome.outputs, indices)
            yield Predicted(batch, outcome.outputs, rows if work.classes else None)
            report.progress("Predicting", done, count)
        self._seconds = time.perf_counter() - started

    def add(self, predicted: Predicted, expected: Tensors) -> None:
        """`expected` is empty without a reference."""
        outputs = predicted.outputs
        if self._predictions and predicted.rows:
            self._predictions.add(predicted.rows, outputs["logits"], expected.get("logits"))
        if "loss" in outputs:
            self._losses.append(float(outputs["loss"].mean()))
        self._with_nan |= _keys_with_nan(outputs)
        self._with_nan_in_eager |= _keys_with_nan(expected)

    def metrics(self) -> dict[str, float]:
        mean_loss = {"loss": sum(self._losses) / len(self._losses)} if self._losses else {}
        of_rows = self._predictions.metrics() if self._predictions else mean_loss
        return {**self._scorer.metrics(of_rows), "run_s": self._seconds}

    def no_nan(self) -> Check:
        if not self._with_nan:
            return Check(True, 0, 0)
        reason = f"NaN in {listing(self._with_nan)}"
        if self._with_nan <= self._with_nan_in_eager:
            reason += ", in eager PyTorch too. So look at the model and its input, not at the device"
        return Check(False, len(self._with_nan), 0, reason)


def _keys_with_nan(outputs: Tensors) -> set[str]:
    return {key for key, tensor in outputs.items() if tensor.isnan().any()}
