"""Causal language modelling: each position predicts the next token."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.host.seeding import seeded
from runner.measuring import measure
from runner.model import InputSpec
from runner.step import Step, Tensors
from runner.tasks.text import NO_LABEL, Encoded, TokenPrediction, TokenPredictor

log = logging.getLogger(__name__)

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
SAME_LOSS = 1e-2  # wide enough for 16 bits. A model that does not shift its labels is further off


class OwnLoss(TokenPredictor):
    """Calls the network as the Trainer of transformers does, with labels that it shifts by itself."""

    def __init__(self, network: nn.Module, accumulates: bool) -> None:
        super().__init__(network, clears_padding=True)
        self.accumulates = accumulates

    def forward(self, labels: Tensor, label_weights: Tensor, **inputs: Tensor) -> Tensors:
        if not self.training:
            return super().forward(labels, label_weights, **inputs)
        if self.accumulates:  # this micro-batch's share of all labels
            inputs["num_items_in_batch"] = label_weights.numel() / label_weights.max()
        return {"loss": self.network(**inputs, labels=functional.pad(labels[:, :-1], (1, 0), value=NO_LABEL)).loss}


class CausalLM(TokenPrediction):
    sample_texts = PROMPTS
    splits_texts = True

    def for_transform(self, step: Step) -> Step:
        """The network computes the loss, if its own is the same. So a transform can replace that too."""
        if not (step := super().for_transform(step)).training:
            return step
        own = dataclasses.replace(step, module=OwnLoss(step.model, step.micro_batches > 1))
        try:
            ours, theirs = (_gradient_of_logits(each.shared()) for each in (step, own))
        except Exception:
            log.info("The model does not compute its own loss", exc_info=True)
            return step
        return own if measure(theirs, ours).error < SAME_LOSS else step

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


def _gradient_of_logits(step: Step) -> Tensor:
    """It tells two losses apart even for an untrained model, to which all labels are alike."""
    logits: list[Tensor] = []
    step.model.register_forward_hook(lambda module, arguments, result: logits.append(result.logits))
    with seeded(step.seed), torch.enable_grad():
        loss = step.module(**step.split(step.sample)[0])["loss"]
        return torch.autograd.grad(loss, logits[0])[0]
