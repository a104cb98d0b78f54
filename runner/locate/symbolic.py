"""Which axes of a part's inputs to compile as symbolic, so that it gets the kind of program that its model had."""

from __future__ import annotations

from runner.host.marks import marked_axes
from runner.step import Step, Tensors


def varied_axes(around: Step, tensors: Tensors) -> dict[str, list[int]]:
    """An axis is static if its length is known as static in `around`. Any other may come from a length that varies."""
    varying: set[int] = set()
    static = {length for x in around.model.parameters() for length in x.shape}
    for key, x in around.sample.items():
        axes = marked_axes(x).union(around.varied_axes.get(key, ()))
        varying.update(x.shape[axis] for axis in axes)
        static.update(length for axis, length in enumerate(x.shape) if axis not in axes)
    if not varying:
        return {}
    static -= varying
    return {key: [axis for axis, length in enumerate(x.shape) if length not in static] for key, x in tensors.items()}
