"""How each ATen operator is written in ONNX. One without a rule is decomposed by torch into ones that have."""

from runner.export.fx2onnx.rules import activations, indexing, layers, layout, pointwise, random, reductions  # noqa: F401
from runner.export.fx2onnx.rules.table import RULES, Site, find_rule

__all__ = ["RULES", "Site", "find_rule"]
