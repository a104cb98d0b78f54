"""Run the model over the data beside the reference, then time it alone."""

from __future__ import annotations

import time
from contextlib import ExitStack

from runner.checks.inference_parity import InferenceParity
from runner.checks.judging import Finding
from runner.checks.waking import woken_parameters
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import listing
from runner.modes import isolating
from runner.modes.by_products import after_run
from runner.modes.masked_words import MaskedWords
from runner.modes.predictions import check_accuracy, one_pass, questions_about, recording
from runner.modes.timing import WARMUP_STEPS, record_timing
from runner.modes.trial import Trial
from runner.result import Check

TIMED_STEPS = 10


def infer(trial: Trial) -> None:
    executable = trial.compile_step()
    checked, notes = trial.program_for_checks(executable)
    _predict(trial, checked, notes)
    isolating.layers(trial, executable)
    trial.check_repeatable(checked, notes)
    _time(trial, executable)
    after_run(trial, executable)


def _predict(trial: Trial, executable: Executable, notes: list[str]) -> None:
    work, report = trial.work, trial.report
    report.stage("run", "Predicting")
    batches = min(work.steps, work.feed.batches_in(1)) if not work.repeat_batch else work.feed.batches_in(1)
    parity = trial.judge and InferenceParity(trial.judge, trial.rules, classifier=work.classes is not None)
    source = work.feed.source() if batches > 1 else BatchSource.repeating(work.step.sample)
    inputs = source.open()  # a second reading, since the device may do its own elsewhere
    with_nan: set[str] = set()
    losses, started = [], time.perf_counter()
    words = MaskedWords(work.feed) if work.model.inputs.text else None
    with ExitStack() as stack:
        predictions = stack.enter_context(recording(trial, work.classes)) if work.classes else None
        outcomes = executable.run(source, batches, randomness=False)
        for done, (outcome, indices) in enumerate(zip(outcomes, one_pass(work.feed, batches)), start=1):
            outputs = outcome.outputs
            batch = next(inputs) if words or parity else {}
            questions = words.add(batch, outputs, indices) if words else questions_about(work.feed, indices)
            expected = outputs if trial.device.is_reference else {}
            if parity:
                expected = parity.add(batch, outputs, {row: name for row, name, _ in questions})
            if predictions:
                predictions.add(questions, outputs["logits"], expected.get("logits"))
            if "loss" in outputs:
                losses.append(float(outputs["loss"].mean()))
            with_nan.update(key for key, tensor in outputs.items() if tensor.isnan().any())
            report.progress("Predicting", done, batches)

    metrics = predictions.metrics() if predictions else {"loss": sum(losses) / batches} if losses else {}
    metrics = words.metrics(metrics) if words else metrics
    report.record(evidence="ran", metrics={**metrics, "run_s": time.perf_counter() - started})
    trial.check("no_nan", Check(not with_nan, len(with_nan), 0, f"NaN in {listing(with_nan)}" if with_nan else None))
    not_run = Finding.not_run(trial.why_no_parity or "")
    if parity:
        parity.add_buffers(executable)
    trial.record("parity", parity.parity().noting([*notes, *_dormant_note(trial)]) if parity else not_run)
    trial.failed_batch = parity.failed_batch if parity else None
    if predictions:
        trial.check("top5", parity.top5() if parity else not_run.check)
    check_accuracy(trial, metrics)


def _dormant_note(trial: Trial) -> list[str]:
    dormant = [name for name in woken_parameters(trial.work.step) if not name.endswith("bias")]
    return [f"weights that are next to zero hide what feeds them: {listing(dormant)}"] if dormant else []


def _time(trial: Trial, executable: Executable) -> None:
    """On one batch in memory, with neither the reference nor a decoder competing for the cores."""
    work = trial.work
    steps = WARMUP_STEPS + (work.steps if work.repeat_batch else TIMED_STEPS)
    seconds = []
    for outcome in executable.run(BatchSource.repeating(work.step.sample), steps):
        seconds.append(outcome.seconds)
        trial.report.progress("Timing", len(seconds), steps)
    record_timing(trial, seconds)
