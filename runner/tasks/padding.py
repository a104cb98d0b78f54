"""Two ways to fit prompts of different lengths into a batch of one shape."""

from __future__ import annotations

from typing import Callable, List, NamedTuple

import torch

from runner.step import Tensors


class Prompts(NamedTuple):
    batch: Tensors  # the inputs of prefill
    rows: list[int]  # those that still hold the prompt that the data's batch has there


# Takes a batch of the data, which is padded on the left.
Padding = Callable[[Tensors], List[Prompts]]


def on_the_left(batch: Tensors) -> list[Prompts]:
    """All prompts end at the same place in the cache, so they decode together."""
    return [Prompts(batch, list(range(len(batch["input_ids"]))))]


def on_the_right(batch: Tensors) -> list[Prompts]:
    """Each token has the place that it has without padding, and the model counts the positions in its own way.

    A step writes to one place in the cache, so only prompts of one length decode together. One fills the other rows.
    """
    lengths = batch["attention_mask"].sum(1).tolist()
    groups = []
    for length in dict.fromkeys(lengths):
        rows = [row for row, own in enumerate(lengths) if own == length]
        sources = [row if row in rows else rows[0] for row in range(len(lengths))]
        moved = {key: batch[key][sources].roll(length, 1) for key in ("input_ids", "attention_mask")}
        groups.append(Prompts({**moved, "last_token": torch.tensor([length - 1])}, rows))
    return groups
