"""The table of rules, and what a rule is told about the call that it lowers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.export.graph import Graph, Shape, Value
from runner.export.randomness import Randomness
from runner.export.tables import Table

aten = torch.ops.aten
prims = torch.ops.prims

Rule = Callable[..., Any]
RULES = Table()  # by overload (aten.max.dim), or by operator (aten.add) for all of its overloads
lowers = RULES.register


@dataclass(frozen=True)
class Site:
    """A rule's first argument. `shape` and `dtype` are those of the operator's first result."""

    graph: Graph
    randomness: Randomness
    node: torch.fx.Node
    shape: Shape
    dtype: np.dtype[Any]

    def promote(self, operand: Value | float) -> Value:
        """A tensor or a number, in the result's type."""
        return operand.cast(self.dtype) if isinstance(operand, Value) else self.graph.constant(operand, self.dtype)

    def full(self, number: float) -> Value:
        return self.graph.full(self.shape, number, self.dtype)

    def traced_arguments(self) -> Any:
        """The positional arguments as torch saw them: tensors with strides but no data."""
        return torch.fx.map_arg(self.node.args, lambda node: node.meta["val"])


def find_rule(operator: Any) -> Rule | None:
    return RULES.get(operator) or RULES.get(getattr(operator, "overloadpacket", None))
