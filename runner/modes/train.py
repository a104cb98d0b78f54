"""`mode=train`: compare the training step with the reference, train, and check that the model has learned."""

from __future__ import annotations

import dataclasses
import functools
import statistics

from runner.checks.accumulation import accumulation
from runner.checks.learning import IS_EAGER, compare_curves, in_eager_pytorch, loss_decreased, measure_loss
from runner.checks.step_parity import training_parity
from runner.data import BatchSource
from runner.host.memory import release_free_memory
from runner.modes.checking import Checker
from runner.modes.evaluation import Evaluator
from runner.modes.predictions import recording
from runner.modes.saving import after_run
from runner.modes.timing import WARMUP_STEPS, time_both
from runner.modes.training_loop import checkpoint_to_resume, run_steps
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.step import Tensors, assign
from runner.storage.weights import save_weights

MEASURED_BATCHES = 4  # of a stream, for `loss_decreased`


def train(trial: Trial) -> None:
    work = trial.work
    source = BatchSource.repeating(work.step.sample) if work.repeat_batch else work.feed.source()
    checkpoint = checkpoint_to_resume(trial)
    _check_accumulation(trial)
    executable = trial.compile_step()
    checker = Checker(trial, executable)
    _check_parity(trial, checker)
    checker.check_isolated()
    first_outputs = checker.check_repeatable()
    _predict_first_batch(trial, checker, first_outputs)
    _compare_curves(trial, checker, source)

    # The state is restored only now, so that the checks judge a resumed run as they would an unbroken one.
    evaluator = Evaluator(trial, checkpoint) if work.evaluation else None
    losses = run_steps(trial, executable, source, checkpoint, evaluator)
    trained = executable.read_state().weights
    if trial.job.mode.epochs or not work.repeat_batch:
        _save(trial, trained)
    after_run(trial, executable)

    _check_loss(trial, checker, source, trained, losses, first_outputs)
    if evaluator:
        evaluator.after_training(trained, len(losses))
    if len(losses) > WARMUP_STEPS:
        release_free_memory()
        time_both(trial, executable)  # last, since it trains on


def _check_accumulation(trial: Trial) -> None:
    """The losses of our own tasks are made to add up."""
    work = trial.work
    if work.step.micro_batches == 1 or work.task.adds_loss or not work.reference:
        return
    check = accumulation(work.step, is_repeatable=not (work.reference.stays_random or work.reference.drifts))
    if check.passed is False and trial.job.mode.require == "ran":
        check = Check.not_due(f"mode.require=ran accepts that {check.reason}")
    trial.report.check("accumulation", check)


def _check_parity(trial: Trial, checker: Checker) -> None:
    trial.report.stage("check", "Comparing two steps with eager PyTorch")
    reference, loss_only = checker.reference, trial.device.trains_with_loss_alone
    finding = training_parity(checker.program, reference, checker.rules, loss_only=loss_only) if reference else None
    checker.record("parity", finding)
    if reference:
        reference.reset()


def _predict_first_batch(trial: Trial, checker: Checker, outputs: Tensors | None) -> None:
    """The top-5 that the training step itself computes before any update, which needs no further program."""
    work, source = trial.work, BatchSource.repeating(trial.work.step.sample)
    if not work.classes or work.evaluation:
        return
    if not outputs:
        with checker.program.restoring_state():
            outcome, *_ = checker.program.run(source, checker.iterations, schedule=Schedule(0.0), randomness=False)
        outputs = outcome.outputs
    if "logits" in outputs:
        rows = work.task.scorer(work.feed).rows(work.step.sample, outputs, next(work.feed.indices()))
        with recording(trial, work.classes) as predictions:
            expected = work.reference.sample_outputs["logits"] if work.reference else None
            predictions.add(rows, outputs["logits"], expected)


def _compare_curves(trial: Trial, checker: Checker, source: BatchSource) -> None:
    steps, finding = trial.job.mode.compare_steps, None
    if steps and checker.reference:
        # The earlier checks have changed the optimizer's state, if it cannot be reset.
        program = checker.program if checker.can_reset else checker.new_program("curve")
        rules = dataclasses.replace(checker.rules, tolerance=None)
        finding, curves = compare_curves(program, checker.reference, rules, source, steps, trial.report.progress)
        trial.report.send(Update(loss_curves=curves))
    if steps:
        checker.record("loss_curve", finding)


def _check_loss(
    trial: Trial, checker: Checker, source: BatchSource, trained: Tensors, losses: list[float], first: Tensors | None
) -> None:
    """`first` has the outputs of a step on the sample from the initial weights, if a check has taken one."""
    trial.report.stage("check", "Measuring the loss before and after")
    initial = {name: tensor.detach() for name, tensor in trial.work.step.weights().items()}
    batches = checker.iterations * (1 if trial.work.repeat_batch else min(MEASURED_BATCHES, trial.work.steps))
    measure = functools.partial(measure_loss, checker.program, source, batches, stays_random=checker.stays_random)
    before = [float(first["loss"])] if first and trial.work.repeat_batch and checker.can_reset else measure(initial)
    after = measure(trained)
    trial.report.send(Update(metrics={"loss_before": statistics.fmean(before), "loss_after": statistics.fmean(after)}))
    check = loss_decreased(before, after, losses)
    trial.report.check("loss_decreased", check)
    if not check.passed and trial.work.reference:
        trial.report.progress("Training eager PyTorch with the same settings")
        work = trial.work
        cause = (
            IS_EAGER
            if trial.device.is_reference
            else in_eager_pytorch(work.step, work.start, source, work.steps, batches, checker.rules.format)
        )
        check = dataclasses.replace(check, reason=f"{check.reason}. {cause.sentence}")
        if work.has_made_up_loss and not cause.is_device:
            check = Check.not_due("the module returns no loss, and eager PyTorch does not clearly lower a made-up one")
        trial.report.check("loss_decreased", check)


def _save(trial: Trial, trained: Tensors) -> None:
    step, classes = trial.work.step.copy(), trial.work.classes
    assign(step.weights(), trained)
    save_weights(trial.folder / "weights.safetensors", step.model, classes=classes.ids if classes else None)
    trial.work.model.export(step.model, trial.folder)
