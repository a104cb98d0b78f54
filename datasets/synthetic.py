"""Seeded noise in the shape of the model's input or, for a model that brings a batch of its own, that batch."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

from runner.data import DataRequest, Dataset
from runner.model import TextSpec
from runner.step import Tensors

from . import masked


class Synthetic(Dataset):
    repeat_batch = True

    def __init__(self, request: DataRequest) -> None:
        self._request = request
        self.description = "random tokens" if request.inputs.text else "normal noise"
        if request.inputs.batch is not None:
            self.description = "the model's own batch"
            self.batch_size = next((len(tensor) for tensor in request.inputs.batch.values() if tensor.ndim), 1)

    def __len__(self) -> int:
        return (self.batch_size or self._request.batch_size) * self._request.batches

    def example(self, index: int) -> Tensors:
        generator, inputs = np.random.RandomState([self._request.seed, index]), self._request.inputs
        if inputs.text:
            return _random_text(inputs.text, generator)
        return {"input": torch.tensor(generator.standard_normal(inputs.shape), dtype=torch.float32)}

    def batch(self, indices: Sequence[int]) -> Tensors:
        inputs = self._request.inputs
        if inputs.batch is not None:
            return inputs.batch
        return masked.weighted(super().batch(indices)) if inputs.text else super().batch(indices)


def _random_text(spec: TextSpec, generator: np.random.RandomState) -> Tensors:
    length = spec.sequence_length
    features = {
        "input_ids": generator.randint(1, spec.vocabulary_size, length).tolist(),
        "input_mask": [1] * (length - generator.randint(length - spec.mask_tokens) // 4),
        "segment_ids": [0] * (length // 2) + [1] * (length // 2),
        "masked_lm_ids": generator.randint(1, spec.vocabulary_size, spec.mask_tokens).tolist(),
        "next_sentence_labels": [generator.randint(2)],
    }
    positions = generator.choice(range(1, len(features["input_mask"])), spec.mask_tokens, replace=False)
    return masked.as_example({**features, "masked_lm_positions": sorted(positions.tolist())}, spec)
