"""Choosing a padding that leaves a model's logits as they are for each prompt alone.

`parity` cannot tell, since it gives both sides the same padding.
"""

from __future__ import annotations

import logging
from typing import Any, Iterator

import torch
from torch import Tensor

from runner.checks.judging import Comparison, Observed, Rules, Subject, compare
from runner.checks.reference import on_the_host
from runner.checks.rounding import Rounding, format_of, roundings
from runner.data import Dataset
from runner.errors import InvalidInput
from runner.formats import FORMATS
from runner.step import Step, Tensors
from runner.tasks.generation import Generation, prompt_tokens
from runner.tasks.padding import Padding, Prompts, on_the_left, on_the_right

log = logging.getLogger(__name__)


def choose_padding(task: Generation, prefill: Step, dataset: Dataset) -> Padding:
    """Tries the shortest and the longest prompt in eager PyTorch, in float32."""
    if format_of(prefill, "fp32").is_narrow:  # its rounding would hide a small difference
        prefill = prefill.copy()
        prefill.module.float()
    lengths = [int(dataset.example(index)["attention_mask"].sum()) for index in range(len(dataset))]
    extremes = dataset.batch([lengths.index(min(lengths)), lengths.index(max(lengths))])
    if not (on_left := _difference(task, prefill, on_the_left, extremes)):
        return on_the_left
    if not (on_right := _difference(task, prefill, on_the_right, extremes)):
        log.warning("Padding on the left changes this model's logits, so each batch holds prompts of one length only.")
        return on_the_right
    raise InvalidInput(
        "with padding and a static cache the model does not give the logits of a prompt alone. "
        f"Padded on the left, {on_left}. Padded on the right, {on_right}"
    )


def _difference(task: Generation, prefill: Step, padding: Padding, batch: Tensors) -> str | None:
    comparisons = (each for prompts in padding(batch) for each in _compare_rows(task, prefill, prompts))
    return next((each.complaint() for each in comparisons if not each.passed), None)


def _compare_rows(task: Generation, prefill: Step, prompts: Prompts) -> Iterator[Comparison]:
    logits = task.generate_eagerly(prefill, prompts.batch)
    for row in prompts.rows:
        yield from _compare_alone(prefill, prompt_tokens(prompts.batch, row), logits[row])


def _compare_alone(prefill: Step, prompt: Tensor, logits: Tensor) -> list[Comparison]:
    """`logits` has a row for each new token."""
    subject, rules = Subject("output", "logits"), Rules(FORMATS["fp32"])
    text = torch.cat([prompt, logits[:-1].argmax(1)])
    module: Any = prefill.module

    def alone() -> Observed:
        return {subject: module.alone(text, len(logits)).detach}

    def rounded(rounding: Rounding) -> Observed:
        with on_the_host(module, rounding):
            return alone()

    return compare({subject: logits.detach}, alone(), map(rounded, roundings(rules.format)), rules)
