"""The reference's replay of each share of the rows, taken together."""

from __future__ import annotations

from typing import Any, Collection, ContextManager, Sequence

import torch
from torch import Tensor

from runner.checks.layers.hooks import TapId
from runner.checks.layers.program import Tapped
from runner.checks.layers.replay import Replay
from runner.checks.layers.taps import Key
from runner.reference import Reference


class Replays:
    """As a Replay, of all shares."""

    def __init__(self, references: list[Reference], device: list[Tapped], taps: list[TapId]) -> None:
        self._replays = [Replay(reference, share, taps) for reference, share in zip(references, device)]

    @property
    def chosen_scores(self) -> dict[Key, Tensor]:
        return stacked([Tapped(each.chosen_scores, {}) for each in self._replays]).values

    def run(self, arithmetic: ContextManager[Any], until: Collection[TapId] = ()) -> Tapped:
        sides = [each.run(arithmetic, until) for each in self._replays]
        found = stacked(sides)
        for name in {key for each in sides for key in each.gradients if isinstance(key, str)}:
            reached = [each.gradients[name] for each in sides if name in each.gradients]
            found.gradients[name] = torch.stack(reached).sum(0) / len(sides)
        return found


def stacked(sides: Sequence[Tapped]) -> Tapped:
    """A tap's first index becomes that of the share. Weights are those of the first."""

    def stack(parts: list[dict[Key, Tensor]]) -> dict[Key, Tensor]:
        return {
            key: x if isinstance(key, str) else torch.stack([each[key] for each in parts])
            for key, x in parts[0].items()
        }

    return Tapped(stack([each.values for each in sides]), stack([each.gradients for each in sides]))
