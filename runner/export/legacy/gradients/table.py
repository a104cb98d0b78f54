"""The table of gradient rules."""

from collections.abc import Callable, Sequence
from typing import Any

from runner.export.graph import Node, Value
from runner.export.tables import Table

# A rule takes a node and the gradient of each of its outputs. It returns those of the inputs, in their order, and
# may stop before the inputs that have none. Gradients that nothing needs are pruned later.
Gradients = Sequence[Value | None]
Rule = Callable[..., Gradients]
GRADIENTS = Table()
differentiates = GRADIENTS.register


def operands(node: Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for those omitted."""
    return [*node.inputs, *[None] * count][:count]
