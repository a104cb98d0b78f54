"""Average pooling and interpolation as one small matrix for each spatial axis.

Whatever their options, these operators are linear and treat each axis on its own. So the matrices can be read off
the operator itself, and their transposes are its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runner.export import arrays
from runner.export.graph import Array, Shape, Unsupported, Value


def measure(operator: Callable[[Array], Array], space: Shape) -> list[Array]:
    """The matrices, [input, output] for each axis, of an operator on arrays of shape [n, 1, *space]."""
    ones = np.ones((1, 1, *space), np.float32)
    response = operator(ones)[0, 0]
    peak = np.unravel_index(response.argmax(), response.shape)
    matrices = []
    for axis, length in enumerate(space):
        impulses = np.eye(length, dtype=np.float32).reshape(length, 1, *np.where(np.arange(len(space)) == axis, -1, 1))
        line: Any = (slice(None), 0, *peak[:axis], slice(None), *peak[axis + 1 :])
        matrices.append(operator(impulses * ones)[line])
    # Each line also carries the other axes' gain at the peak, which must count once in all.
    return [matrices[0], *(matrix / response[peak] for matrix in matrices[1:])]


def forward(x: Value, matrices: Sequence[Array]) -> Value:
    if x.dtype.kind != "f":
        raise Unsupported("it averages integers")
    for axis, matrix in enumerate(matrices, start=x.rank - len(matrices)):
        product = arrays.swap(x, axis, -1).apply("MatMul", np.ascontiguousarray(matrix, x.dtype))
        x = arrays.swap(product, axis, -1)
    return x


def gradient(dy: Value, matrices: Sequence[Array]) -> Value:
    return forward(dy, [matrix.T for matrix in matrices])
