"""Both gradients of a 3x3 convolution with a quarter of the products, by Winograd's minimal filtering, F(4x4, 3x3).

The input's gradient is a convolution of `dy`, and the weight's is that convolution's adjoint applied to `x`, so the two
share the transformed `dy`. The forward pass does not use this, since its limits are too tight for the extra error.
"""

from collections.abc import Sequence

import numpy as np

from runner.export import arrays
from runner.export.graph import Array, Value

KERNEL, TILE = 3, 4
WINDOW = TILE + KERNEL - 1
POINTS = (0, 1, -1, 0.5, -2)  # with infinity. With these the error is about 2e-6


def _evaluation(coefficients: int) -> Array:
    """Takes a polynomial to its values at the points, along both axes of a square."""
    along_one = np.vstack([np.vander(POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])
    return np.kron(along_one, along_one)


# A correlation is the transpose of a product of polynomials: evaluate, multiply, interpolate.
OF_TILE, OF_WINDOW = _evaluation(TILE), np.linalg.inv(_evaluation(WINDOW)).T
OF_MIRRORED_KERNEL = _evaluation(KERNEL)[:, ::-1]


def is_faster(x: Value, weight: Value) -> bool:
    """With few channels or few pixels, the transforms cost more than they save."""
    return weight.shape[2:] == (KERNEL, KERNEL) and min(weight.shape[:2]) >= 16 and x.size // x.shape[1] >= 256


def gradients(x: Value, weight: Value, dy: Value, padding: Sequence[int]) -> list[Value]:
    """Returns those of the input and the weight, for no stride, dilation or groups. `padding` precedes each axis."""
    outputs, inputs = weight.shape[:2]
    of_tile, of_window, of_kernel = (x.graph.constant(m, x.dtype) for m in (OF_TILE, OF_WINDOW, OF_MIRRORED_KERNEL))
    corners = [np.arange(0, length, TILE) for length in x.shape[2:]]
    tiles = _squares(x, corners, TILE)
    windows = _squares(dy, [own + before - (KERNEL - 1) for own, before in zip(corners, padding, strict=True)], WINDOW)
    spectrum = of_window.apply("Gemm", _gather(dy, windows)).reshape(WINDOW**2, -1, outputs)

    kernels = of_kernel.apply("Gemm", weight.reshape(-1, KERNEL**2), transB=1).reshape(-1, outputs, inputs)
    tiled = of_tile.apply("Gemm", spectrum.apply("MatMul", kernels).reshape(WINDOW**2, -1), transA=1)
    in_order = np.argsort(tiles.ravel())[: x.shape[2] * x.shape[3]]
    dx = tiled.reshape(tiles.size, -1).apply("Gather", in_order).transpose(1, 0).reshape(*x.shape)

    cotangent = of_tile.apply("Gemm", _gather(x, tiles)).reshape(WINDOW**2, -1, inputs)
    d_kernels = spectrum.transpose(0, 2, 1).apply("MatMul", cotangent).reshape(WINDOW**2, -1)
    return [dx, d_kernels.apply("Gemm", of_kernel, transA=1).reshape(*weight.shape)]


def _squares(x: Value, corners: list[Array], side: int) -> Array:
    """For each place in a square and each square, the number of its pixel. One past the last stands for padding."""
    height, width = x.shape[2:]
    down, across, top, left = np.ix_(np.arange(side), np.arange(side), *corners)
    row, column = top + down, left + across
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(inside, row * width + column, height * width).reshape(side**2, -1)


def _gather(x: Value, squares: Array) -> Value:
    """A row for each place in a square, which runs over squares, samples and channels."""
    pixels = x.reshape(x.shape[0] * x.shape[1], -1).transpose(1, 0)
    if squares.max() == pixels.shape[0]:
        pixels = arrays.pad(pixels, [0, 0], [1, 0])
    return pixels.apply("Gather", squares).reshape(len(squares), -1)
