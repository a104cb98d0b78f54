"""Masked language modelling: some tokens are hidden, and are to be predicted."""

from __future__ import annotations

import numpy as np

from runner.errors import InvalidInput
from runner.step import Tensors
from runner.tasks.text import NO_LABEL, Encoded, TokenPrediction

MASKED_SHARE = 0.15


class MaskedLM(TokenPrediction):
    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        """A text that has masks of its own keeps them, and has no labels."""
        example, mask = super().example(encoded, generator), self.tokenizer.mask_id
        if mask is None:
            raise InvalidInput(f"the tokenizer of {self.spec.source} has no mask token, which masked_lm needs")
        labels = self.padded([], NO_LABEL)
        words = [at for at, token in enumerate(encoded.tokens) if token not in self.tokenizer.special_ids]
        if words and mask not in encoded.tokens:
            chosen = generator.choice(words, max(1, round(MASKED_SHARE * len(words))), replace=False).tolist()
            labels[chosen] = example["input_ids"][chosen]
            example["input_ids"][chosen] = mask
        return {**example, "labels": labels}

    def shown_positions(self, example: Tensors) -> list[int]:
        return [at for at, token in enumerate(example["input_ids"].tolist()) if token == self.tokenizer.mask_id]
