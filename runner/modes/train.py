"""Probe the training step against the reference, train, and see whether the model learned."""

from __future__ import annotations

import dataclasses
import math

from runner.checks.learning import loss_decreased, measure_loss
from runner.checks.training_parity import training_parity
from runner.data import BatchSource, Feed
from runner.devices.base import Executable
from runner.modes.predictions import check_accuracy, one_pass, questions_about, recording
from runner.modes.resuming import checkpoint_to_resume, restore, save_checkpoint
from runner.modes.timing import record_timing
from runner.modes.trial import Classes, Trial
from runner.optimizer import Schedule
from runner.result import Check
from runner.step import GRADIENT_NORM, Tensors, assign
from runner.weights import save_weights

MEASURED_BATCHES = 4  # of a stream, for `loss_decreased`


def train(trial: Trial) -> None:
    work = trial.work
    source = BatchSource.repeating(work.step.sample) if work.repeat_batch else work.feed.source()
    checkpoint = checkpoint_to_resume(trial)
    executable = trial.compile_step()
    probe, notes = trial.program_for_checks(executable)
    initial = {name: tensor.detach() for name, tensor in work.step.weights().items()}

    trial.report.stage("check", "Comparing two steps with eager PyTorch")
    if trial.why_no_parity:
        trial.check("parity", Check.not_run(trial.why_no_parity))
    else:
        parity = training_parity(probe, trial.reference, trial.device.arithmetic, trial.job.mode.tolerance)
        trial.check("parity", parity, notes)
    if work.classes and not work.evaluation:
        _predict_first_batch(trial, probe, work.classes)

    # Only now, so that every check judges a resumed run as it would the unbroken one.
    if checkpoint:
        restore(trial, executable, checkpoint)
    losses = _run_steps(trial, executable, source, checkpoint.losses if checkpoint else [])
    trained = executable.read_state().weights
    if trial.job.mode.epochs or not work.repeat_batch:
        _save(trial, trained)

    trial.report.stage("check", "Measuring the loss before and after")
    batches = 1 if work.repeat_batch else min(MEASURED_BATCHES, work.steps)
    before, after = (
        measure_loss(probe, source, batches, weights, stays_random=trial.reference.stays_random)
        for weights in (initial, trained)
    )
    trial.check("loss_decreased", loss_decreased(before, after, losses))
    if work.classes and work.evaluation:
        _evaluate(trial, work.evaluation, work.classes, trained)


def _run_steps(trial: Trial, executable: Executable, source: BatchSource, earlier: list[float]) -> list[float]:
    work, report, every = trial.work, trial.report, trial.job.mode.checkpoint_every
    report.stage("run", "Training")
    losses, seconds = list(earlier), []
    outcomes = executable.run(dataclasses.replace(source, start=len(earlier)), work.steps - len(earlier))
    for index, outcome in enumerate(outcomes, start=len(earlier)):
        losses.append(float(outcome.outputs["loss"]))
        seconds.append(outcome.seconds)
        metrics = {key: float(value) for key, value in outcome.outputs.items() if key in ("loss", GRADIENT_NORM)}
        speed = {"step_ms": 1000 * outcome.seconds, "step_samples_per_s": work.feed.batch_size / outcome.seconds}
        report.step(index, **metrics, learning_rate=work.step.schedule.rate(index), **speed)
        report.progress(f"Training, loss {losses[-1]:.4g}", index + 1, work.steps)
        if not math.isfinite(losses[-1]):  # it never recovers
            break
        if (every and len(losses) % every == 0) or (every != 0 and len(losses) == work.steps):
            save_checkpoint(trial, executable, losses)
    report.record(metrics={"loss": losses[-1]})
    record_timing(trial, seconds)
    if not report.checks["parity"].passed:
        report.record(evidence="ran")
    return losses


def _predict_first_batch(trial: Trial, executable: Executable, classes: Classes) -> None:
    """The top-5 that the training step itself computes before any update, which needs no further program."""
    work = trial.work
    original = executable.read_state()
    [outcome] = executable.run(BatchSource.repeating(work.step.sample), 1, schedule=Schedule(0.0), randomness=False)
    executable.write_state(original)
    if "logits" in outcome.outputs:
        with recording(trial, classes) as predictions:
            expected = trial.reference.sample_outputs["logits"]
            predictions.add(questions_about(work.feed, next(work.feed.indices())), outcome.outputs["logits"], expected)


def _save(trial: Trial, trained: Tensors) -> None:
    step, classes = trial.work.step.copy(), trial.work.classes
    assign(step.weights(), trained)
    save_weights(trial.folder / "weights.safetensors", step.model, classes=classes.ids if classes else None)
    trial.work.model.export(step.model, trial.folder)


def _evaluate(trial: Trial, feed: Feed, classes: Classes, trained: Tensors) -> None:
    """Hand the trained weights to an inference step, compiled for the same device."""
    step = dataclasses.replace(
        trial.work.step, sample=feed.first_batch(), optimizer=None, micro_batches=1, replicas=1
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
