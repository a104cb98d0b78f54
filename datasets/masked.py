"""An example for BERT, in the terms of Google's pretraining records."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch

from runner.data import DataRequest
from runner.errors import InvalidInput
from runner.model import TextSpec
from runner.step import Tensors


def text_spec(request: DataRequest) -> TextSpec:
    if request.inputs.text is None:
        raise InvalidInput("this data needs a model that takes text, such as model=bert_tiny")
    return request.inputs.text


def lengths(spec: TextSpec) -> dict[str, int]:
    of_tokens = dict.fromkeys(("input_ids", "input_mask", "segment_ids"), spec.sequence_length)
    of_masks = dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), spec.mask_tokens)
    return {**of_tokens, **of_masks, "next_sentence_labels": 1}


def as_example(features: Mapping[str, Sequence[int]], spec: TextSpec) -> Tensors:
    """Padded with zeros. `input_mask` is 1 for a real token, and `next_sentence_labels` 1 for a random sentence."""
    example = {
        name: torch.tensor([*features[name], *[0] * (length - len(features[name]))])
        for name, length in lengths(spec).items()
    }
    example["next_sentence_labels"] = example["next_sentence_labels"][0]
    return {**example, "position_ids": torch.arange(spec.sequence_length)}


def weighted(batch: Tensors) -> Tensors:
    """With weights under which the mean over all mask slots is the mean over the used ones, whose ids are not 0.

    They are made for the whole batch, so that its micro-batches add up to it however many words each has masked.
    """
    used = (batch["masked_lm_ids"] != 0).float()
    return {**batch, "masked_lm_weights": used * used.numel() / used.sum().clamp(min=1)}
