"""One linear layer: the smallest model that a device can train."""

from __future__ import annotations

import math
from typing import Sequence

from torch import nn

from runner.model import InputSpec, Model


class Linear(Model):
    size_advice = "Lower model.input_shape or model.num_classes"

    def __init__(self, input_shape: Sequence[int], num_classes: int) -> None:
        self.inputs = InputSpec(tuple(input_shape))
        self.num_classes = num_classes

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        assert num_classes
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(self.inputs.shape), num_classes))
