"""Masked language modelling with next-sentence prediction, on examples as in Google's records for BERT."""

from __future__ import annotations

import dataclasses
from typing import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from runner.data import Feed
from runner.errors import InvalidInput
from runner.model import InputSpec, TextSpec
from runner.step import Tensors
from runner.tasks.base import Classes, ScoredRow, Scorer, Task
from runner.tasks.text import mean_weights


class MaskedWords(Scorer):
    reads_batch = True

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._pairs, self._loss, self._right = 0, 0.0, 0

    def rows(self, batch: Tensors, outputs: Tensors, indices: Sequence[int]) -> list[ScoredRow]:
        """One for each masked word. It also scores the sentence pairs."""
        logits, labels = outputs["sentence_logits"][: len(indices)], batch["next_sentence_labels"][: len(indices)]
        self._pairs += len(indices)
        self._loss += float(functional.cross_entropy(logits, labels, reduction="sum"))
        self._right += int((logits.argmax(1) == labels).sum())
        positions, words = batch["masked_lm_positions"].tolist(), batch["masked_lm_ids"].tolist()
        return [
            ScoredRow(row * len(words[row]) + slot, f"{self.feed.dataset.name(index)} (token {position})", word or None)
            for row, index in enumerate(indices)
            for slot, (position, word) in enumerate(zip(positions[row], words[row]))
            if position  # an unused slot points at [CLS]
        ]

    def metrics(self, of_rows: dict[str, float]) -> dict[str, float]:
        """Means over all words and all pairs, so that they do not depend on the batch size."""
        if not of_rows:
            return {}
        loss = of_rows["loss"] + self._loss / self._pairs
        return {**of_rows, "loss": loss, "next_sentence_accuracy": self._right / self._pairs}


class BertPretraining(Task):
    synthetic_description = "random tokens"

    def scorer(self, feed: Feed) -> Scorer:
        return MaskedWords(feed)

    def synthetic_example(self, generator: np.random.RandomState) -> Tensors:
        spec = text_spec(self.inputs)
        length = spec.sequence_length
        features = {
            "input_ids": generator.randint(1, spec.vocabulary_size, length).tolist(),
            "input_mask": [1] * (length - generator.randint(length - spec.mask_tokens) // 4),
            "segment_ids": [0] * (length // 2) + [1] * (length // 2),
            "masked_lm_ids": generator.randint(1, spec.vocabulary_size, spec.mask_tokens).tolist(),
            "next_sentence_labels": [generator.randint(2)],
        }
        positions = generator.choice(range(1, len(features["input_mask"])), spec.mask_tokens, replace=False)
        return as_example({**features, "masked_lm_positions": sorted(positions.tolist())}, spec)

    def at_length(self, length: int) -> Task:
        spec = text_spec(self.inputs)
        if length <= spec.mask_tokens:
            raise InvalidInput(f"a sequence must be longer than model.mask_tokens={spec.mask_tokens}")
        text = dataclasses.replace(spec, sequence_length=length)
        return BertPretraining(dataclasses.replace(self.inputs, text=text))

    def full_example(self, generator: np.random.RandomState) -> Tensors:
        example = self.synthetic_example(generator)
        return {**example, "input_mask": torch.ones_like(example["input_mask"])}

    def finish_batch(self, batch: Tensors) -> Tensors:
        return with_mask_weights(batch)

    def shown_classes(self, feed: Feed, head: Classes | None) -> Classes | None:
        if feed.training:  # a training step returns no logits
            return None
        words = feed.dataset.vocabulary
        return Classes.named([*words, *map(str, range(len(words), text_spec(self.inputs).vocabulary_size))])

    def has_targets(self, feed: Feed, sample: Tensors) -> bool:
        return "masked_lm_ids" in sample and bool(sample["masked_lm_ids"].any())


def text_spec(inputs: InputSpec) -> TextSpec:
    if inputs.text is None:
        raise InvalidInput("this data needs a model that takes text, such as model=hf or model=bert_tiny")
    return inputs.text


def feature_lengths(spec: TextSpec) -> dict[str, int]:
    of_tokens = dict.fromkeys(("input_ids", "input_mask", "segment_ids"), spec.sequence_length)
    of_masks = dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), spec.mask_tokens)
    return {**of_tokens, **of_masks, "next_sentence_labels": 1}


def as_example(features: Mapping[str, Sequence[int]], spec: TextSpec) -> Tensors:
    """Padded with zeros. `input_mask` is 1 for a real token, and `next_sentence_labels` 1 for a random sentence."""
    lengths = feature_lengths(spec)
    example = {name: torch.tensor([*features[name], *[0] * (n - len(features[name]))]) for name, n in lengths.items()}
    example["next_sentence_labels"] = example["next_sentence_labels"][0]
    return {**example, "position_ids": torch.arange(spec.sequence_length)}


def with_mask_weights(batch: Tensors) -> Tensors:
    """A mask slot whose id is 0 is not used."""
    return {**batch, "masked_lm_weights": mean_weights(batch["masked_lm_ids"] != 0)}
