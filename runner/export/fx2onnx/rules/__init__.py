"""How each ATen operator is written in ONNX. One without a rule is decomposed by torch into ones that have."""

from runner.export.fx2onnx.rules import (  # noqa: F401
    activations,
    complex_numbers,
    indexing,
    layers,
    layout,
    pointwise,
    quantized,
    random,
    reductions,
)
from runner.export.fx2onnx.rules.table import RULES, Site, find_rule

__all__ = ["RULES", "Site", "find_rule"]
