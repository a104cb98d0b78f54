"""Scoring a model that fills in masked words and judges whether two sentences belong together."""

from __future__ import annotations

from typing import Sequence

from torch.nn import functional

from runner.data import Feed
from runner.modes.predictions import Question
from runner.step import Tensors


class MaskedWords:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._pairs, self._loss, self._right = 0, 0.0, 0

    def add(self, batch: Tensors, outputs: Tensors, indices: Sequence[int]) -> list[Question]:
        """Scores the sentence pairs, and returns what the rows of `logits` answer."""
        logits, labels = outputs["sentence_logits"][: len(indices)], batch["next_sentence_labels"][: len(indices)]
        self._pairs += len(indices)
        self._loss += float(functional.cross_entropy(logits, labels, reduction="sum"))
        self._right += int((logits.argmax(1) == labels).sum())
        positions, words = batch["masked_lm_positions"].tolist(), batch["masked_lm_ids"].tolist()
        return [
            Question(row * len(words[row]) + slot, f"{self._feed.dataset.name(index)} (token {position})", word or None)
            for row, index in enumerate(indices)
            for slot, (position, word) in enumerate(zip(positions[row], words[row]))
            if position  # an unused slot points at [CLS]
        ]

    def metrics(self, of_words: dict[str, float]) -> dict[str, float]:
        """Means over all words and all pairs, so that they do not depend on the batch size."""
        if not of_words:
            return {}
        loss = of_words["loss"] + self._loss / self._pairs
        return {**of_words, "loss": loss, "next_sentence_accuracy": self._right / self._pairs}
