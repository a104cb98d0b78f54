"""The classifier of Graphcore's FP8 test: one linear layer, with a GELU on its logits."""

from __future__ import annotations

from torch import nn

from runner.model import InputSpec, Model

DEVIATION = 0.02


class MnistLinear(Model):
    inputs = InputSpec((1, 28, 28))
    num_classes = 10

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        assert num_classes
        linear = nn.Linear(28 * 28, num_classes)
        nn.init.trunc_normal_(linear.weight, std=DEVIATION, a=-2 * DEVIATION, b=2 * DEVIATION)
        nn.init.zeros_(linear.bias)
        return nn.Sequential(nn.Flatten(), linear, nn.GELU())
