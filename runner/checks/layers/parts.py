"""A part: as many nodes as one program can check."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Collection, Iterable, NamedTuple, Sequence

from runner.checks.layers.hooks import TapId
from runner.checks.layers.taps import Key, Node, Nodes


class Size(NamedTuple):
    elements: float
    taps: float = math.inf

    @classmethod
    def of(cls, nodes: Collection[Node]) -> Size:
        elements = sum(node.shape.numel() * (1 + node.has_gradient + len(node.branches)) for node in nodes)
        return cls(elements, len(nodes))


@dataclass(frozen=True)
class Part:
    judged: Sequence[Key]
    taps: dict[TapId, Node]  # those that it needs for them

    @property
    def ids(self) -> list[TapId]:
        return [each for tap, node in self.taps.items() for each in (tap, *node.branches)]


def in_order(nodes: Nodes, keys: Iterable[Key]) -> list[Key]:
    """That of the forward pass. A weight goes with its first use."""
    order = {key: number for number, key in enumerate(nodes)}

    def position(key: Key) -> tuple[int, int]:
        uses = nodes[key].children if isinstance(key, str) else [key]
        return min(map(order.__getitem__, uses), default=0), order[key]

    return sorted(keys, key=position)


def first_part(nodes: Nodes, pending: Sequence[Key], limit: Size) -> Part:
    """The first of `pending` whose taps stay within `limit`, unless one node alone needs more."""
    taps: set[Key] = set()
    count, elements = 0, 0.0
    for key in pending:
        new = {each for each in _neighbours(nodes, key) if isinstance(each, TapId)} - taps
        elements += Size.of([nodes[each] for each in new]).elements
        if new and taps and (elements > limit.elements or len(taps) + len(new) > limit.taps):
            break
        taps |= new
        count += 1
    # In the order of `nodes`, so that the program is the same in every process.
    return Part(pending[:count], {key: node for key, node in nodes.items() if isinstance(key, TapId) and key in taps})


def _neighbours(nodes: Nodes, key: Key) -> set[Key]:
    """The nodes to take from the device, so that this node's value and gradient depend only on the code next to it."""
    found, pending = {key, *nodes[key].parents}, [key] if nodes[key].has_gradient or isinstance(key, str) else []
    followed = set(pending)
    while pending:
        for child in nodes[pending.pop()].children - followed:
            found |= {child, *nodes[child].parents}
            followed.add(child)
            # Within a reentrant checkpoint no tap has a gradient, and yet one flows through it.
            if nodes[key].has_gradient and not nodes[child].has_gradient:
                pending.append(child)
    return found
