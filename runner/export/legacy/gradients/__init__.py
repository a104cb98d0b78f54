"""The gradient of each ONNX operator, written in ONNX operators."""

from runner.export.legacy.gradients import layers, layout, pointwise, reductions  # noqa: F401
from runner.export.legacy.gradients.table import GRADIENTS

__all__ = ["GRADIENTS"]
