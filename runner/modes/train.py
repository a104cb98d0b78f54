"""Probe the training step against the reference, train, and see whether the model learned."""

from __future__ import annotations

import dataclasses
import math
import time
from threading import Event
from typing import Iterator

from runner.checks.curves import compare_curves
from runner.checks.judging import Finding
from runner.checks.learning import loss_decreased, measure_loss
from runner.checks.step_parity import training_parity
from runner.data import BatchSource, Feed
from runner.devices.base import Executable, Outcome
from runner.modes import isolating
from runner.modes.by_products import after_run
from runner.modes.predictions import check_accuracy, one_pass, questions_about, recording
from runner.modes.resuming import checkpoint_to_resume, restore, save_checkpoint
from runner.modes.step_log import StepLog
from runner.modes.stopping import deferred_interruption
from runner.modes.timing import record_timing
from runner.modes.trial import Classes, Trial
from runner.optimizer import Schedule
from runner.step import Tensors, assign
from runner.weights import save_weights

MEASURED_BATCHES = 4  # of a stream, for `loss_decreased`


def train(trial: Trial) -> None:
    work = trial.work
    source = BatchSource.repeating(work.step.sample) if work.repeat_batch else work.feed.source()
    checkpoint = checkpoint_to_resume(trial)
    executable = trial.compile_step()
    probe = _check_before_training(trial, executable, source)
    initial = {name: tensor.detach() for name, tensor in work.step.weights().items()}

    # Only now, so that every check judges a resumed run as it would the unbroken one.
    taken = work.first_step
    if checkpoint:
        restore(trial, executable, checkpoint)
        taken = checkpoint.state.step
    elif work.shipped and work.first_step:
        work.shipped.carry_on(executable)
    losses = _run_steps(trial, executable, source, taken, checkpoint.losses if checkpoint else [])
    trained = executable.read_state().weights
    if trial.job.mode.epochs or not work.repeat_batch:
        _save(trial, trained)
    after_run(trial, executable)

    trial.report.stage("check", "Measuring the loss before and after")
    batches = trial.steps_in_a_check * (1 if work.repeat_batch else min(MEASURED_BATCHES, work.steps))
    before, after = (
        measure_loss(probe, source, batches, weights, stays_random=trial.stays_random) for weights in (initial, trained)
    )
    trial.check("loss_decreased", loss_decreased(before, after, losses))
    if work.classes and work.evaluation:
        _evaluate(trial, work.evaluation, work.classes, trained)


def _check_before_training(trial: Trial, executable: Executable, source: BatchSource) -> Executable:
    """Returns the program on which checks are made."""
    work, mode, judge = trial.work, trial.job.mode, trial.judge
    probe, notes = trial.program_for_checks(executable)
    not_run = Finding.not_run(trial.why_no_parity or "")
    trial.report.stage("check", "Comparing two steps with eager PyTorch")
    if judge:
        parity = training_parity(probe, judge, trial.rules, loss_alone=trial.device.trains_with_loss_alone)
        trial.record("parity", parity.noting(notes))
    else:
        trial.record("parity", not_run)
    isolating.layers(trial, executable)
    isolating.update(trial, executable)
    isolating.randomness(trial, executable)
    outputs = trial.check_repeatable(probe, notes)
    if work.classes and not work.evaluation:
        _predict_first_batch(trial, outputs or _first_outputs(trial, probe), work.classes)
    if mode.compare_steps and judge:
        # An optimizer's state that cannot be reset has moved by now.
        fresh = probe if trial.can_reset(probe) else trial.program_for_checks(executable, "curve")[0]
        rules = dataclasses.replace(trial.rules, tolerance=None)
        finding, curves = compare_curves(fresh, judge, rules, source, mode.compare_steps, trial.report.progress)
        trial.report.record(loss_curves=curves)
        trial.record("loss_curve", finding.noting(notes))
    elif mode.compare_steps:
        trial.record("loss_curve", not_run)
    return probe


def _run_steps(
    trial: Trial, executable: Executable, source: BatchSource, taken: int, earlier: list[float]
) -> list[float]:
    """The state has `taken` steps behind it. `earlier` holds the losses of those that count as this job's."""
    work, report, every = trial.work, trial.report, trial.job.mode.checkpoint_every
    report.stage("run", "Training")
    offset = taken - len(earlier)
    log, started = StepLog(work, report, earlier, offset), time.perf_counter()
    with deferred_interruption(report) as interrupted:
        for steps in _legs(len(earlier), work.steps, every):
            try:
                outcomes = executable.run(dataclasses.replace(source, start=offset + len(log.losses)), steps)
                _follow(outcomes, log, interrupted, work.step.device_iterations)
            finally:
                log.send()
            if not math.isfinite(log.losses[-1]):  # it never recovers
                break
            can_resume = every != 0 and save_checkpoint(trial, executable, log.losses) and len(log.losses) < work.steps
            report.record(provenance={"resumable": can_resume})
            if interrupted.is_set():
                advice = f"to go on after step {len(log.losses)}, add mode.resume={trial.folder}"
                raise KeyboardInterrupt(advice if can_resume else "")
    report.record(metrics={"loss": log.losses[-1], "run_s": time.perf_counter() - started})
    record_timing(trial, log.seconds)
    return log.losses


def _follow(outcomes: Iterator[Outcome], log: StepLog, interrupted: Event, at_once: int) -> None:
    for outcome in outcomes:
        log.add(outcome)
        if not math.isfinite(log.losses[-1]) or (interrupted.is_set() and len(log.losses) % at_once == 0):
            return


def _legs(done: int, total: int, every: int | None) -> Iterator[int]:
    """The steps from one checkpoint to the next. A device's state can be read between runs alone."""
    while done < total:
        steps = min(every - done % every, total - done) if every else total - done
        yield steps
        done += steps


def _first_outputs(trial: Trial, executable: Executable) -> Tensors:
    source = BatchSource.repeating(trial.work.step.sample)
    with executable.restoring_state():
        outcome, *_ = executable.run(source, trial.steps_in_a_check, schedule=Schedule(0.0), randomness=False)
    return outcome.outputs


def _predict_first_batch(trial: Trial, outputs: Tensors, classes: Classes) -> None:
    """The top-5 that the training step itself computes before any update, which needs no further program."""
    if "logits" in outputs:
        feed, expected = trial.work.feed, trial.reference.sample_outputs["logits"] if trial.reference else None
        with recording(trial, classes) as predictions:
            predictions.add(questions_about(feed, next(feed.indices())), outputs["logits"], expected)


def _save(trial: Trial, trained: Tensors) -> None:
    step, classes = trial.work.step.copy(), trial.work.classes
    assign(step.weights(), trained)
    save_weights(trial.folder / "weights.safetensors", step.model, classes=classes.ids if classes else None)
    trial.work.model.export(step.model, trial.folder)


def _evaluate(trial: Trial, feed: Feed, classes: Classes, trained: Tensors) -> None:
    """Hand the trained weights to an inference step, compiled for the same device."""
    step = dataclasses.replace(
        trial.work.step, sample=feed.first_batch(), optimizer=None, micro_batches=1, replicas=1, device_iterations=1
    ).copy()
    assign(step.weights(), trained)
    executable = trial.compile(step, "evaluation")
    trial.report.stage("run", "Evaluating")
    batches = feed.batches_in(1)
    with recording(trial, classes) as predictions:
        outcomes = executable.run(feed.source(), batches)
        for done, (outcome, indices) in enumerate(zip(outcomes, one_pass(feed, batches)), start=1):
            predictions.add(questions_about(feed, indices), outcome.outputs["logits"], None)
            trial.report.progress("Evaluating", done, batches)
    metrics = predictions.metrics()
    metrics["eval_loss"] = metrics.pop("loss")
    trial.report.record(metrics=metrics)
    check_accuracy(trial, metrics)
