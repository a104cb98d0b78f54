"""Seeded noise in the shape of the model's input or, for a model that brings a batch of its own, that batch."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from runner.data import DataRequest, Dataset
from runner.step import Tensors
from runner.tasks import task_of


class Synthetic(Dataset):
    repeat_batch = True

    def __init__(self, request: DataRequest) -> None:
        self._request = request
        self._task = task_of(request.inputs)
        self.description = self._task.synthetic_description
        if request.inputs.batch is not None:
            self.description = "the model's own batch"
            self.batch_size = next((len(tensor) for tensor in request.inputs.batch.values() if tensor.ndim), 1)

    def __len__(self) -> int:
        return (self.batch_size or self._request.batch_size) * self._request.batches

    def example(self, index: int) -> Tensors:
        return self._task.synthetic_example(np.random.RandomState([self._request.seed, index]))

    def batch(self, indices: Sequence[int]) -> Tensors:
        own = self._request.inputs.batch
        return self._task.finish_batch(super().batch(indices)) if own is None else own
