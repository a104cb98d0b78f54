"""`mode=train`: compare the training step with the reference, train, and check that the model has learned."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from typing import Mapping

from torch import Tensor

from runner.checks import accumulation, end_of_run, loss_curve
from runner.checks.given import Given
from runner.checks.judging import Finding
from runner.checks.learning import IS_EAGER, in_eager_pytorch, loss_decreased, measure_loss
from runner.checks.parity import training
from runner.checks.sharding import agreement
from runner.data import BatchSource
from runner.modes.checking import Checker, check_replacement
from runner.modes.evaluation import Evaluator
from runner.modes.predictions import recording
from runner.modes.saving import after_run
from runner.modes.timing import WARMUP_STEPS, time_both, time_reference
from runner.modes.training_loop import checkpoint_to_resume, run_steps
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.step import State, Tensors
from runner.storage.checkpoint import FILE, FOLDER, read_checkpoint
from runner.storage.weights import save_weights

MEASURED_BATCHES = 4  # of a stream, for `loss_decreased`


def train(trial: Trial) -> None:
    work = trial.work
    source = BatchSource.repeating(work.step.sample) if work.repeat_batch else work.feed.source()
    checkpoint = checkpoint_to_resume(trial)
    executable = trial.compile_step()
    checker = Checker(trial, executable)
    checker.check_sharding(agreement.check_start)
    checker.prepare()
    check_replacement(trial)
    _check_accumulation(trial, checker)
    trial.report.stage("check", "Comparing two steps with eager PyTorch")
    if uncompared := checker.uncompared():
        trial.checks.record("parity", uncompared)
    else:
        checker.record("parity", training.check(checker.given))
    checker.check_shapes()
    checker.check_isolated()
    first_outputs = checker.check_repeatable()
    _predict_first_batch(trial, checker, first_outputs)
    if trial.job.mode.compare_steps:
        _compare_curves(trial, checker, source, trial.job.mode.compare_steps)

    # The state is restored only now, so that the checks judge a resumed run as they would an unbroken one.
    evaluator = Evaluator(trial, checker, checkpoint) if work.evaluation else None
    losses = run_steps(trial, executable, source, checkpoint, evaluator)
    checker.check_sharding(agreement.check_end)
    checker.check_end_of_run(functools.partial(_late_step, trial, losses))
    trained = State(executable.live_state().weights).copy(like=work.step).weights
    if trial.job.mode.epochs or not work.repeat_batch:
        _save(trial, trained)
    after_run(trial, executable)

    _check_loss(trial, checker, source, trained, losses, first_outputs)
    if evaluator:
        evaluator.after_training(trained, len(losses))
    if len(losses) <= WARMUP_STEPS:
        return
    if work.step.is_large:  # taking turns would keep two training states in memory
        del trained
        executable.close()
        time_reference(trial)
    else:
        time_both(trial, executable)  # last, since it trains on


def _late_step(trial: Trial, losses: list[float], given: Given) -> Finding:
    if not math.isfinite(losses[-1]):
        return Finding.not_run("the loss is not finite")
    may_be_saved = trial.job.mode.checkpoint_every != 0 and (trial.folder / FOLDER / FILE).exists()
    read = functools.partial(read_checkpoint, trial.folder, verify=False)  # the job has just written it
    if given.step.is_large and may_be_saved and read().losses == losses:
        return end_of_run.late_step(given, lambda: read().state)
    return end_of_run.late_step(given)


def _check_accumulation(trial: Trial, checker: Checker) -> None:
    """The losses of our own tasks are made to add up."""
    work = trial.work
    if work.step.micro_batches == 1 or work.task.adds_loss or work.has_made_up_loss or not work.step.has_code:
        return
    check = accumulation.check(checker.given).check
    if check.passed is False and trial.job.mode.require == "ran":
        check = Check.not_due(f"mode.require=ran accepts that {check.reason}")
    trial.checks.record("accumulation", check)


def _predict_first_batch(trial: Trial, checker: Checker, outputs: Tensors | None) -> None:
    """The top-5 that the training step itself computes before any update, which needs no further program."""
    work, source = trial.work, BatchSource.repeating(trial.work.step.sample)
    if not work.classes or work.evaluation:
        return
    if not outputs:
        with (program := checker.given.program).restoring_state(like=work.step):
            outcome, *_ = program.run(source, checker.iterations, schedule=Schedule(0.0), randomness=False)
        outputs = outcome.outputs
    if "logits" in outputs:
        rows = work.task.scorer(work.feed).rows(work.step.sample, outputs, next(work.feed.indices()))
        with recording(trial, work.classes) as predictions:
            expected = work.reference.traits.outputs["logits"] if work.step.has_code else None
            predictions.add(rows, outputs["logits"], expected)


def _compare_curves(trial: Trial, checker: Checker, source: BatchSource, steps: int) -> None:
    if uncompared := checker.uncompared():
        trial.checks.record("loss_curve", uncompared)
        return
    finding = loss_curve.check(checker.with_fresh_optimizer(), source, steps, trial.report.progress)
    trial.report.send(Update(loss_curves=finding.losses))
    checker.record("loss_curve", finding)


def _check_loss(
    trial: Trial,
    checker: Checker,
    source: BatchSource,
    trained: Mapping[str, Tensor],
    losses: list[float],
    first: Tensors | None,
) -> None:
    """`first` has the outputs of a step on the sample from the initial weights, if a check has taken one."""
    work, given = trial.work, checker.given
    trial.report.stage("check", "Measuring the loss before and after")
    batches = checker.iterations * (1 if work.repeat_batch else min(MEASURED_BATCHES, work.steps))
    number = given.program.live_state().step

    def measure(weights: Mapping[str, Tensor]) -> list[float]:
        state = State(weights, step=number)
        return measure_loss(given.program, source, batches, state, stays_random=checker.stays_random)

    if first and work.repeat_batch and given.can_reset:
        before = [float(first["loss"])]
    else:
        before = measure(work.step.initial_state().weights)
    after = measure(trained)
    trial.report.send(Update(metrics={"loss_before": statistics.fmean(before), "loss_after": statistics.fmean(after)}))
    trial.checks.record("loss_decreased", check := loss_decreased(before, after, losses))
    if check.passed or not work.step.has_code:
        return
    trial.report.progress("Training eager PyTorch with the same settings")
    if trial.is_own_reference:
        cause = IS_EAGER
    else:
        cause = in_eager_pytorch(work.reference, work.start, source, work.steps, batches, given.rules.format)
    check = dataclasses.replace(check, reason=f"{check.reason}. {cause.sentence}")
    if work.has_made_up_loss and not cause.is_device:
        check = Check.not_due("the module returns no loss, and eager PyTorch does not clearly lower a made-up one")
    trial.checks.record("loss_decreased", check)


def _save(trial: Trial, trained: Mapping[str, Tensor]) -> None:
    work, network = trial.work, trial.work.network_with(trained)
    save_weights(trial.folder / "weights.safetensors", network, classes=work.classes.ids if work.classes else None)
    if work.model:
        work.model.export(network, trial.folder)
