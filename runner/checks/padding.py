"""Choosing a padding that leaves a model's logits as they are for each prompt alone.

`parity` cannot tell, since it gives both sides the same padding.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any

import torch
from torch import Tensor

from runner.checks.judging import Comparison, Observed, Rules, Subject, compare
from runner.data import Dataset
from runner.devices.pytorch import places
from runner.errors import InvalidInput, raising
from runner.formats import FORMATS
from runner.reference import Reference
from runner.reference.arithmetic import computing
from runner.reference.rounding import Rounding, format_of, roundings
from runner.step import Step, Tensors, snapshot
from runner.tasks.generation import Generation, prompt_tokens
from runner.tasks.padding import Padding, on_the_left, on_the_right

log = logging.getLogger(__name__)


def choose_padding(task: Generation, prefill: Reference, dataset: Dataset) -> Padding:
    """Tries the shortest and the longest prompt in eager PyTorch, in float32."""
    if format_of(prefill.step, "fp32").is_narrow:  # its rounding would hide a small difference
        prefill = Reference(prefill.step.shared(), prefill.place)
        prefill.step.module.float()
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


def decode_step(task: Generation, prefill: Reference, prompts: Tensors) -> tuple[Step, Tensor]:
    """The step that decodes after `prompts`, in the reference's place, and the logits of the first new token."""
    outputs = snapshot(prefill.call(own := prefill.copy(), prompts))
    step = task.decode_step(dataclasses.replace(own, sample=prompts), outputs)
    places.move(step.module, prefill.place)
    return step, outputs["logits"]


def _difference(task: Generation, prefill: Reference, padding: Padding, batch: Tensors) -> str | None:
    for prompts, rows in padding(batch):
        logits = _generate(task, prefill, prompts)
        for row in rows:
            for comparison in _compare_alone(prefill, prompt_tokens(prompts, row), logits[row]):
                if not comparison.passed:
                    return comparison.complaint()
    return None


def _generate(task: Generation, prefill: Reference, prompts: Tensors) -> Tensor:
    """The logits by row and new token. It refuses a model that cannot decode with static shapes."""
    decode, first = decode_step(task, prefill, prompts)
    module: Any = decode.module
    logits = [first]
    for number in range(1, max(task.spec.new_tokens, 2)):
        batch = task.decode_batch(prompts, logits[-1].argmax(1), number)
        with raising(InvalidInput, "the model fails in eager PyTorch when it decodes"):
            logits.append(prefill.call(decode, batch)["logits"].cpu())
        if module.next_layout != module.cache.layout:
            raise InvalidInput("the model's cache is not static: a shape or a number in it changes with each token")
    return torch.stack(logits, 1)


def _compare_alone(prefill: Reference, prompt: Tensor, logits: Tensor) -> list[Comparison]:
    """`logits` has a row for each new token."""
    subject, rules = Subject("output", "logits"), Rules(FORMATS["fp32"])
    text = torch.cat([prompt, logits[:-1].argmax(1)])
    prefill = prefill.for_modes
    own = prefill.copy()
    module: Any = own.module
    module.forward = functools.partial(module.alone, count=len(logits))

    def alone(rounding: Rounding | None = None) -> Observed:
        with computing(own, prefill.place, rounding):
            return {subject: prefill.call(own, {"tokens": text})["logits"].detach}

    return compare({subject: logits.detach}, alone(), map(alone, roundings(rules.format)), rules)
