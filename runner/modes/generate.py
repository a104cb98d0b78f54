"""`mode=generate`: prefill each batch of prompts, decode greedily, and compare every step with the reference."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Dict, Optional, Sequence

from runner.checks.generation import Parity, of_both_programs
from runner.checks.greedy import Run, on_device, on_reference, run_once
from runner.checks.padding import choose_padding
from runner.devices.base import Executable
from runner.errors import InvalidInput, printable
from runner.modes.checking import Checker
from runner.modes.predictions import KEPT_IN_RESULT, batch_indices
from runner.modes.saving import after_run
from runner.modes.timing import record_step_times, time_reference
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check
from runner.step import Step, Tensors
from runner.storage.files import csv_writer, spreadsheet_cell
from runner.tasks.generation import Generation
from runner.tasks.padding import Padding, on_the_left

TIMED_PREFILLS = 3
SHORT_PROMPT, SHORT_TEXT = 2, 4  # in tokens
COLUMNS = ("prompt", "text", "reference_text")
Texts = Dict[str, Optional[str]]  # by column


def generate(trial: Trial) -> None:
    task = trial.work.task
    assert isinstance(task, Generation)
    if not trial.device.keeps_inference_state:
        raise InvalidInput(f"device={trial.job.device.name} cannot keep a KV cache as state, which mode=generate needs")
    trial.report.progress("Comparing padded prompts with the prompts alone")
    step = trial.work.step
    if (padding := choose_padding(task, step, trial.work.feed.dataset)) is not on_the_left:
        trial = _with_step(trial, dataclasses.replace(step, sample=padding(step.sample)[0].batch))
    decoding = _with_step(trial, task.decode_step(trial.work.step))
    prefill, decode = trial.compile_step("prefill"), decoding.compile_step("decode")
    checkers = Checker(trial, prefill), Checker(decoding, decode, "decode_probe")
    _generate_and_compare(trial, task, padding, *checkers)
    _check_layers(trial, decoding, *checkers)
    checkers[0].check_repeatable()
    _time(decoding, task, prefill, decode, trial.work.step.sample)
    after_run(decoding, decode)


def _with_step(trial: Trial, step: Step) -> Trial:
    return dataclasses.replace(trial, work=dataclasses.replace(trial.work, step=step))


def _generate_and_compare(trial: Trial, task: Generation, padding: Padding, prefill: Checker, decode: Checker) -> None:
    feed, report, new_tokens = trial.work.feed, trial.report, task.spec.new_tokens
    report.stage("run", "Generating")
    references = (prefill.reference, decode.reference) if prefill.reference and decode.reference else None
    parity = Parity(*references, decode.program, prefill.rules) if references else None
    batches, with_nan = feed.batches_in(1), 0
    texts: list[Texts] = []
    for done, (batch, indices) in enumerate(zip(feed.source().open(), batch_indices(feed, batches)), start=1):
        by_row: dict[int, Texts] = {}
        for prompts, rows in padding(batch):
            own = on_device(task, prompts, prefill.program, decode.program, new_tokens)
            expected = own if trial.device.is_reference else None
            if references and parity:
                expected = on_reference(task, prompts, *references, new_tokens)
                parity.compare(own)
            by_row.update({row: _texts(task, row, own, expected) for row in rows})
            with_nan += any(each.isnan().any() for each in own.logits)
        texts += [by_row[row] for row in range(len(indices))]
        report.progress("Generating", done, batches)
    _record_texts(trial, texts)
    report.check("no_nan", Check(not with_nan, with_nan, 0, "NaN in logits" if with_nan else None))
    if parity:
        _finish_parity(trial, task, padding, parity, prefill, decode)
    else:
        (decode if prefill.reference else prefill).record("parity", None)


def _finish_parity(
    trial: Trial, task: Generation, padding: Padding, parity: Parity, prefill: Checker, decode: Checker
) -> None:
    """Adds short prompts, since after a long one 16-bit rounding can hide a wrong position or a lost token."""
    prompts, _ = padding(task.first_tokens(trial.work.feed.first_batch(), SHORT_PROMPT))[0]
    own = on_device(task, prompts, prefill.program, decode.program, min(task.spec.new_tokens, SHORT_TEXT))
    parity.compare(own, f" (prompts cut to {SHORT_PROMPT} tokens)")
    trial.checks.failed_step = parity.failed_step
    decode.record("parity", parity.finding())


def _texts(task: Generation, row: int, own: Run, expected: Run | None) -> Texts:
    sides = (printable(task.text(side.tokens[row].tolist())) if side else None for side in (own, expected))
    return dict(zip(COLUMNS, (printable(task.prompt(own.prompts, row)), *sides)))


def _record_texts(trial: Trial, texts: Sequence[Texts]) -> None:
    with csv_writer(trial.folder / "generated.csv", COLUMNS) as writer:
        writer.writerows(map(spreadsheet_cell, each.values()) for each in texts)
    trial.report.send(Update(evidence="ran", generated=list(texts[:KEPT_IN_RESULT])))


def _check_layers(trial: Trial, decoding: Trial, prefill: Checker, decode: Checker) -> None:
    for (name, of_prefill), (_, of_decode) in zip(prefill.isolated_findings(), decode.isolated_findings()):
        for program, finding in ((trial, of_prefill), (decoding, of_decode)):
            if finding.check.passed is False:
                trial.checks.failed_step = trial.checks.failed_step or program.work.step
        trial.checks.record(name, of_both_programs(of_prefill, of_decode, prefill.rules))


def _time(decoding: Trial, task: Generation, prefill: Executable, decode: Executable, prompts: Tensors) -> None:
    decoding.report.progress("Timing")
    first_token = statistics.median(run_once(prefill, prompts)[1] for _ in range(TIMED_PREFILLS))
    decoding.report.send(Update(metrics={"time_to_first_token_ms": 1000 * first_token}))
    if seconds := on_device(task, prompts, prefill, decode, task.spec.new_tokens).seconds:
        record_step_times(decoding, seconds, rate="tokens_per_s")
        time_reference(decoding)
