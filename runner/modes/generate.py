"""`mode=generate`: prefill each batch of prompts, decode greedily, and compare every step with the reference."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections import deque
from typing import Callable, Dict, Iterator, Optional, Sequence, Tuple

from runner.checks import end_of_run
from runner.checks.greedy import Run, greedy, run_once
from runner.checks.padding import choose_padding, decode_step
from runner.checks.parity import generation
from runner.devices.base import Executable
from runner.devices.pytorch import places
from runner.errors import InvalidInput, printable
from runner.modes.checking import Checker, check_replacement
from runner.modes.predictions import KEPT_IN_RESULT, batch_indices
from runner.modes.quantization import Cost, check_quantizer
from runner.modes.saving import after_run
from runner.modes.timing import record_step_times, time_reference
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check
from runner.reference import Reference
from runner.step import Step, Tensors
from runner.storage.files import csv_writer, spreadsheet_cell
from runner.tasks.generation import Generation
from runner.tasks.padding import Padding, on_the_left

TIMED_PREFILLS = 3
SHORT_PROMPT, SHORT_TEXT = 2, 4  # in tokens
COLUMNS = ("prompt", "text", "reference_text")
Texts = Dict[str, Optional[str]]  # by column
PrefillAndDecode = Tuple[Executable, Executable]


def generate(trial: Trial) -> None:
    task = trial.work.task
    assert isinstance(task, Generation)
    if not trial.device.keeps_inference_state:
        raise InvalidInput(f"device={trial.job.device.name} cannot keep a KV cache as state, which mode=generate needs")
    trial.report.progress("Comparing padded prompts with the prompts alone")
    if (padding := choose_padding(task, trial.work.reference, trial.work.feed.dataset)) is not on_the_left:
        prompts = padding(trial.work.step.sample)[0].batch
        trial = _changed(trial, lambda side: dataclasses.replace(side.step, sample=prompts))
    step = trial.work.step
    decoding = _changed(trial, lambda side: _decode_step(task, side))
    prefill, decode = trial.compile_step("prefill"), decoding.compile_step("decode")
    checkers = Checker(trial, prefill), Checker(decoding, decode, "decode_probe")
    check_replacement(trial, decoding)
    check_quantizer(trial)
    compared = _generate_and_compare(trial, task, padding, *checkers)
    if trial.work.unquantized:
        (cost := Cost(trial)).add_text(compared)
        cost.report()
    for (name, of_prefill), (_, of_decode) in zip(*(each.isolated_findings() for each in checkers)):
        trial.checks.record(name, generation.of_both_programs(of_prefill, of_decode, checkers[0].given.rules))
    checkers[0].check_repeatable()
    timed = _time(decoding, task, prefill, decode, step.sample)
    checkers[1].check_end_of_run(lambda given: end_of_run.timed_generation(given, checkers[0].given, compared, timed))
    after_run(decoding, decode)


def _changed(trial: Trial, change: Callable[[Reference], Step]) -> Trial:
    return dataclasses.replace(trial, work=trial.work.changed(change))


def _decode_step(task: Generation, prefill: Reference) -> Step:
    """On the host, as every job's step."""
    step = decode_step(task, prefill, prefill.step.sample)[0]
    places.move(step.module, places.HOST)
    return step


def _generate_and_compare(trial: Trial, task: Generation, padding: Padding, prefill: Checker, decode: Checker) -> Run:
    """Returns the run on the sample."""
    trial.report.stage("run", "Generating")
    programs, uncompared = (prefill.given.program, decode.given.program), prefill.uncompared() or decode.uncompared()
    eager = None if uncompared else (prefill.given.reference.executable(), decode.given.reference.executable())
    first = next(later := _generate_all(trial, task, padding, programs, eager))
    if uncompared:
        deque(later, 0)
        trial.checks.record("parity", uncompared)
        return first

    def runs() -> Iterator[tuple[Run, str]]:
        yield from ((run, "") for run in itertools.chain([first], later))
        # After a long prompt, 16-bit rounding can hide a wrong position or a lost token.
        prompts, _ = padding(task.first_tokens(trial.work.feed.first_batch(), SHORT_PROMPT))[0]
        short = greedy(task, prompts, *programs, min(task.spec.new_tokens, SHORT_TEXT))
        yield short, f" (prompts cut to {SHORT_PROMPT} tokens)"

    decode.record("parity", generation.check(decode.given, prefill.given, runs()))
    return first


def _generate_all(
    trial: Trial, task: Generation, padding: Padding, device: PrefillAndDecode, eager: PrefillAndDecode | None
) -> Iterator[Run]:
    """Yields the device's run for each batch of prompts, and at the end records both sides' texts."""
    feed, new_tokens = trial.work.feed, task.spec.new_tokens
    batches, with_nan = feed.batches_in(1), 0
    texts: list[Texts] = []
    for done, (batch, indices) in enumerate(zip(feed.source().open(), batch_indices(feed, batches)), start=1):
        by_row: dict[int, Texts] = {}
        for prompts, rows in padding(batch):
            yield (own := greedy(task, prompts, *device, new_tokens))
            expected = greedy(task, prompts, *eager, new_tokens) if eager else None
            by_row.update({row: _texts(task, row, own, own if trial.is_own_reference else expected) for row in rows})
            with_nan += any(each.isnan().any() for each in own.logits)
        texts += [by_row[row] for row in range(len(indices))]
        trial.report.progress("Generating", done, batches)
    _record_texts(trial, texts)
    trial.checks.record("no_nan", Check(not with_nan, with_nan, 0, "NaN in logits" if with_nan else None))


def _texts(task: Generation, row: int, own: Run, expected: Run | None) -> Texts:
    sides = (printable(task.text(side.tokens[row].tolist())) if side else None for side in (own, expected))
    return dict(zip(COLUMNS, (printable(task.prompt(own.prompts, row)), *sides)))


def _record_texts(trial: Trial, texts: Sequence[Texts]) -> None:
    with csv_writer(trial.folder / "generated.csv", COLUMNS) as writer:
        writer.writerows(map(spreadsheet_cell, each.values()) for each in texts)
    trial.checks.reach("ran")
    trial.report.send(Update(generated=list(texts[:KEPT_IN_RESULT])))


def _time(decoding: Trial, task: Generation, prefill: Executable, decode: Executable, prompts: Tensors) -> Run:
    decoding.report.progress("Timing")
    first_token = statistics.median(run_once(prefill, prompts)[1] for _ in range(TIMED_PREFILLS))
    decoding.report.send(Update(metrics={"time_to_first_token_ms": 1000 * first_token}))
    run = greedy(task, prompts, prefill, decode, task.spec.new_tokens)
    if run.seconds:
        record_step_times(decoding, run.seconds, rate="tokens_per_s")
        time_reference(decoding)
    return run
