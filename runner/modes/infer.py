"""Run the model over the data beside the reference, then time it alone."""

from __future__ import annotations

import time
from contextlib import nullcontext

from runner.checks.inference_parity import InferenceParity
from runner.checks.zero_init import zero_init_replacements
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import listing
from runner.modes.checking import Checker
from runner.modes.predictions import batch_indices, check_accuracy, recording
from runner.modes.saving import after_run
from runner.modes.timing import WARMUP_STEPS, record_step_times, time_both
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check
from runner.step import Tensors

TIMED_STEPS = 10


def infer(trial: Trial) -> None:
    executable = trial.compile_step()
    checker = Checker(trial, executable)
    reference, ranks = checker.reference, trial.work.classes is not None
    parity = InferenceParity(reference, checker.rules, classifier=ranks) if reference else None
    metrics = _predict(trial, checker.program, parity)
    _check_parity(trial, checker, parity)
    check_accuracy(trial, metrics)
    checker.check_isolated()
    has_repeated = checker.check_repeatable() is not None
    _time(trial, executable, warmup=0 if has_repeated and checker.program is executable else WARMUP_STEPS)
    after_run(trial, executable)


def _predict(trial: Trial, executable: Executable, parity: InferenceParity | None) -> dict[str, float]:
    work, report = trial.work, trial.report
    report.stage("run", "Predicting")
    batches = min(work.steps, work.feed.batches_in(1)) if not work.repeat_batch else work.feed.batches_in(1)
    source = work.feed.source() if batches > 1 else BatchSource.repeating(work.step.sample)
    inputs = source.open()  # a second reading, since the device may do its own elsewhere
    scorer, losses, started = work.task.scorer(work.feed), [], time.perf_counter()
    with_nan: set[str] = set()
    in_eager_too: set[str] = set()
    with recording(trial, work.classes) if work.classes else nullcontext() as predictions:
        outcomes = executable.run(source, batches, randomness=False)
        for done, (outcome, indices) in enumerate(zip(outcomes, batch_indices(work.feed, batches)), start=1):
            batch, outputs = next(inputs) if parity or scorer.reads_batch else {}, outcome.outputs
            rows = scorer.rows(batch, outputs, indices)
            expected = outputs if trial.device.is_reference else {}
            if parity:
                expected = parity.add(batch, outputs, {row: name for row, name, _ in rows})
            if predictions:
                predictions.add(rows, outputs["logits"], expected.get("logits"))
            if "loss" in outputs:
                losses.append(float(outputs["loss"].mean()))
            with_nan |= _keys_with_nan(outputs)
            in_eager_too |= _keys_with_nan(expected)
            report.progress("Predicting", done, batches)
    mean_loss = {"loss": sum(losses) / batches} if losses else {}
    metrics = scorer.metrics(predictions.metrics() if predictions else mean_loss)
    report.send(Update(evidence="ran", metrics={**metrics, "run_s": time.perf_counter() - started}))
    reason = f"NaN in {listing(with_nan)}"
    if with_nan <= in_eager_too:
        reason += ", in eager PyTorch too. So look at the model and its input, not at the device"
    report.check("no_nan", Check(not with_nan, len(with_nan), 0, reason if with_nan else None))
    return metrics


def _keys_with_nan(outputs: Tensors) -> set[str]:
    return {key for key, tensor in outputs.items() if tensor.isnan().any()}


def _check_parity(trial: Trial, checker: Checker, parity: InferenceParity | None) -> None:
    finding = None
    if parity:
        parity.add_buffers(checker.program)
        near_zero = [name for name in zero_init_replacements(trial.work.step) if not name.endswith("bias")]
        notes = [f"weights that are next to zero hide what feeds them: {listing(near_zero)}"] if near_zero else []
        finding, trial.checks.failed_batch = parity.parity().noting(notes), parity.failed_batch
    checker.record("parity", finding)
    if trial.work.classes:
        trial.report.check("top5", parity.top5() if parity else trial.report.checks["parity"])


def _time(trial: Trial, executable: Executable, warmup: int) -> None:
    """On one batch in memory, with no decoder competing for the cores."""
    steps = trial.work.steps if trial.work.repeat_batch else TIMED_STEPS
    record_step_times(trial, time_both(trial, executable, steps, warmup), warmup=warmup)
