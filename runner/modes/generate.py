"""`mode=generate`: prefill each batch of prompts, decode greedily, and compare every step with the reference."""

from __future__ import annotations

import dataclasses
import statistics
from dataclasses import dataclass, field
from typing import Callable, Sequence

import torch
from torch import Tensor

from runner.checks.generation import compare_decoding, compare_prefill, of_both_programs, run_once
from runner.checks.judging import Comparison, conclude
from runner.checks.reference import Reference
from runner.devices.base import Executable
from runner.errors import InvalidInput, printable
from runner.modes.checking import Checker
from runner.modes.predictions import KEPT_IN_RESULT, batch_indices
from runner.modes.saving import after_run
from runner.modes.timing import record_step_times, time_reference
from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Check
from runner.step import State, Tensors
from runner.storage.files import csv_writer, spreadsheet_cell
from runner.tasks.generation import Generation, cache_of

TIMED_PREFILLS = 3
COLUMNS = ("prompt", "text", "reference_text")


@dataclass
class Run:
    """One side's greedy generation from one batch of prompts."""

    prefilled: Tensors  # the outputs of prefill
    logits: list[Tensor] = field(default_factory=list)  # for each new token
    seconds: list[float] = field(default_factory=list)  # of each decoding step

    @property
    def tokens(self) -> Tensor:
        return torch.stack([each.argmax(1) for each in self.logits], 1)


def generate(trial: Trial) -> None:
    task = trial.work.task
    assert isinstance(task, Generation)
    if not trial.device.keeps_inference_state:
        raise InvalidInput(f"device={trial.job.device.name} cannot keep a KV cache as state, which mode=generate needs")
    decoding = dataclasses.replace(trial, work=dataclasses.replace(trial.work, step=task.decode_step(trial.work.step)))
    prefill, decode = trial.compile_step("prefill"), decoding.compile_step("decode")
    checkers = Checker(trial, prefill), Checker(decoding, decode, "decode_probe")
    _generate_and_compare(trial, task, *checkers)
    _check_layers(trial, decoding, *checkers)
    checkers[0].check_repeatable()
    _time(decoding, task, prefill, decode, trial.work.step.sample)
    after_run(decoding, decode)


def _greedy(
    task: Generation,
    prompts: Tensors,
    prefilled: Tensors,
    decoder: Executable | Reference,
    decode: Callable[[Tensors], tuple[Tensors, float]],
) -> Run:
    decoder.write_state(State(cache_of(prefilled)))
    run = Run(prefilled, [prefilled["logits"]])
    for number in range(1, task.spec.new_tokens):
        outputs, seconds = decode(task.decode_batch(prompts, run.logits[-1].argmax(1), number))
        run.logits.append(outputs["logits"])
        run.seconds.append(seconds)
    return run


def _on_device(task: Generation, prompts: Tensors, prefill: Executable, decode: Executable) -> Run:
    return _greedy(task, prompts, run_once(prefill, prompts)[0], decode, lambda batch: run_once(decode, batch))


def _on_reference(task: Generation, prompts: Tensors, prefill: Reference, decode: Reference) -> Run:
    return _greedy(task, prompts, prefill.run(prompts), decode, lambda batch: (decode.run(batch), 0.0))


def _generate_and_compare(trial: Trial, task: Generation, prefill: Checker, decode: Checker) -> None:
    feed, report, rules = trial.work.feed, trial.report, prefill.rules
    report.stage("run", "Generating")
    batches, texts, with_nan = feed.batches_in(1), [], 0
    comparisons: list[Comparison] = []
    for done, (prompts, indices) in enumerate(zip(feed.source().open(), batch_indices(feed, batches)), start=1):
        own = _on_device(task, prompts, prefill.program, decode.program)
        expected = own if trial.device.is_reference else None
        if prefill.reference and decode.reference:
            expected = _on_reference(task, prompts, prefill.reference, decode.reference)
            if all(each.passed for each in comparisons):
                comparisons += _compare(trial, task, prompts, own, expected, prefill, decode)
        for row in range(len(indices)):
            sides = (printable(task.text(side.tokens[row].tolist())) if side else None for side in (own, expected))
            texts.append(dict(zip(COLUMNS, (printable(task.prompt(prompts, row)), *sides))))
        with_nan += any(each.isnan().any() for each in own.logits)
        report.progress("Generating", done, batches)
    _record_texts(trial, texts)
    report.check("no_nan", Check(not with_nan, with_nan, 0, "NaN in logits" if with_nan else None))
    (decode if prefill.reference else prefill).record("parity", conclude(comparisons, rules) if comparisons else None)


def _compare(
    trial: Trial, task: Generation, prompts: Tensors, own: Run, expected: Run, prefill: Checker, decode: Checker
) -> list[Comparison]:
    assert prefill.reference
    assert decode.reference
    found = compare_prefill(own.prefilled, prefill.reference, prefill.rules, prompts)
    if not all(each.passed for each in found):
        trial.checks.failed_step = prefill.reference.step
        return found
    fed = [task.decode_batch(prompts, tokens, n) for n, tokens in enumerate(expected.tokens.T[:-1], start=1)]
    agreed = int((own.tokens == expected.tokens).all(0).cumprod(0).sum())
    own_logits = dict(enumerate(own.logits[1 : agreed + 1]))
    found += compare_decoding(decode.program, decode.reference, decode.rules, cache_of(own.prefilled), fed, own_logits)
    if not all(each.passed for each in found):
        trial.checks.failed_step = decode.reference.step
    return found


def _record_texts(trial: Trial, texts: Sequence[dict[str, str | None]]) -> None:
    with csv_writer(trial.folder / "generated.csv", COLUMNS) as writer:
        writer.writerows(map(spreadsheet_cell, each.values()) for each in texts)
    trial.report.send(Update(evidence="ran", generated=list(texts[:KEPT_IN_RESULT])))


def _check_layers(trial: Trial, decoding: Trial, prefill: Checker, decode: Checker) -> None:
    for (name, of_prefill), (_, of_decode) in zip(prefill.isolated_findings(), decode.isolated_findings()):
        if of_decode.check.passed is False and of_prefill.check.passed is not False:
            trial.checks.failed_step = trial.checks.failed_step or decoding.work.step
        trial.checks.record(name, of_both_programs(of_prefill, of_decode, prefill.rules))


def _time(decoding: Trial, task: Generation, prefill: Executable, decode: Executable, prompts: Tensors) -> None:
    decoding.report.progress("Timing")
    first_token = statistics.median(run_once(prefill, prompts)[1] for _ in range(TIMED_PREFILLS))
    decoding.report.send(Update(metrics={"time_to_first_token_ms": 1000 * first_token}))
    if seconds := _on_device(task, prompts, prefill, decode).seconds:
        record_step_times(decoding, seconds, rate="tokens_per_s")
        time_reference(decoding)
