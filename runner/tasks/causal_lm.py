"""Causal language modelling: each position predicts the next token."""

from __future__ import annotations

import dataclasses

import numpy as np

from runner.model import InputSpec
from runner.step import Tensors
from runner.tasks.text import NO_LABEL, Encoded, TokenPrediction

PROMPTS = (
    "Once upon a time there was a",
    "The capital of France is",
    "A compiler is a program that",
    "One, two, three, four, five,",
    "To make a cup of tea, first",
    "The quick brown fox jumps",
    "Water freezes when it gets",
    "My favourite season is the",
)


class CausalLM(TokenPrediction):
    sample_texts = PROMPTS
    splits_texts = True

    def for_generation(self, new_tokens: int) -> InputSpec:
        tokens = dataclasses.replace(self.spec, new_tokens=new_tokens)
        return dataclasses.replace(self.inputs, task="generation", tokens=tokens)

    def encode(self, text: str) -> list[Encoded]:
        tokens, length = self.tokenizer.encode(text), self.spec.sequence_length
        return [Encoded(tokens[start : start + length]) for start in range(0, len(tokens), length)]

    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        return {**super().example(encoded, generator), "labels": self.padded(encoded.tokens[1:], NO_LABEL)}

    def shown_positions(self, example: Tensors) -> list[int]:
        return [int(example["attention_mask"].sum()) - 1]
