"""Pieces from which the cases build their models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


class Fit(nn.Module):
    """Fits a chain of layers to a wave, which is the same for each row."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        y = self.body(x)
        goal = torch.arange(y.shape[-1]).sin().to(y.dtype)
        return {"y": y, "loss": (y - goal).square().mean()}


def graph(text: str, opset: int, **constants: Any) -> onnx.ModelProto:
    """An ONNX model from its text form. The constants become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> net {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.checker.check_model(model)
    return model
