"""Convolutions of any rank, and their gradients, which ONNX lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.export import arrays
from runner.export.graph import Shape, Value


@dataclass(frozen=True)
class Convolution:
    """The geometry of a convolution. A transposed convolution is its `input_gradient`."""

    strides: Sequence[int]
    before: Sequence[int]  # padding
    after: Sequence[int]
    dilations: Sequence[int]
    groups: int

    def forward(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        return x.apply(
            "Conv",
            weight,
            bias,
            kernel_shape=weight.shape[2:],
            strides=self.strides,
            pads=[*self.before, *self.after],
            dilations=self.dilations,
            group=self.groups,
        )

    def gradients(self, x: Value, weight: Value, dy: Value) -> list[Value]:
        """Of the input, the weight and the bias."""
        return [self.input_gradient(dy, weight, x.shape), self._weight_gradient(x, dy, weight.shape), _per_channel(dy)]

    def transposed_gradients(self, x: Value, weight: Value, dy: Value) -> list[Value]:
        """The same for the transposed convolution, in which `x` and `dy` change roles."""
        dx = _corner(self.forward(dy, weight), x.shape)
        return [dx, self._weight_gradient(dy, x, weight.shape), _per_channel(dy)]

    def input_gradient(self, dy: Value, weight: Value, input_shape: Shape) -> Value:
        reach = np.multiply(self.dilations, np.subtract(weight.shape[2:], 1))
        before = (reach - self.before).tolist()
        after = (np.add(input_shape[2:], self.before) - dy.shape[2:]).tolist()
        if max(self.strides) == 1 and min(before + after) >= 0:
            # ONNX Runtime's Conv is far better tuned than its ConvTranspose.
            reverse = Convolution(self.strides, before, after, self.dilations, self.groups)
            return reverse.forward(dy, self._mirrored(weight))
        padded = dy.apply("ConvTranspose", weight, strides=self.strides, dilations=self.dilations, group=self.groups)
        uncovered = np.add(input_shape[2:], self.before) - padded.shape[2:]
        return arrays.pad(padded, [-width for width in self.before], uncovered.tolist())

    def _weight_gradient(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        if self.groups == 1:
            return self._weight_gradient_by_product(x, dy, weight_shape)
        return self._weight_gradient_by_convolution(x, dy, weight_shape)

    def _mirrored(self, weight: Value) -> Value:
        """Flip the kernel, and exchange input and output channels within each group."""
        outputs, inputs, *kernel = weight.shape
        grouped = weight.reshape(self.groups, outputs // self.groups, inputs, math.prod(kernel))
        return arrays.flip(grouped, [3]).transpose(0, 2, 1, 3).reshape(self.groups * inputs, -1, *kernel)

    def _weight_gradient_by_product(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        """Gather each output position's patch with the channels last, so that one matrix product does the work."""
        outputs, inputs, *kernel = weight_shape
        padded = arrays.pad(x, self.before, self.after)
        pixels = padded.reshape(x.shape[0], inputs, -1).transpose(0, 2, 1)
        corners = arrays.grid(dy.shape[2:], self.strides, padded.shape[2:])
        taps = arrays.grid(kernel, self.dilations, padded.shape[2:])
        if len(taps) > 1 or len(corners) != pixels.shape[1]:
            pixels = pixels.apply("Gather", x.graph.constant(corners[:, None]) + taps, axis=1)
        patches = pixels.reshape(-1, len(taps) * inputs)
        rows = dy.reshape(x.shape[0], outputs, -1).transpose(1, 0, 2).reshape(outputs, -1)
        product = rows.apply("MatMul", patches).reshape(outputs, len(taps), inputs)
        return product.transpose(0, 2, 1).reshape(*weight_shape)

    def _weight_gradient_by_convolution(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        """Slide `dy` over `x` as a kernel, with the batch as the channels that are summed."""
        batch, _, *space = x.shape
        inputs = weight_shape[1]
        regrouped = x.reshape(batch, self.groups, inputs, -1).transpose(2, 1, 0, 3).reshape(inputs, -1, *space)
        sliding = Convolution(self.dilations, self.before, self.after, self.strides, self.groups)
        return _corner(arrays.swap(sliding.forward(regrouped, arrays.swap(dy, 0, 1)), 0, 1), weight_shape)


def _corner(x: Value, shape: Shape) -> Value:
    """Drop the extra windows that fit where a stride left input over."""
    for axis, length in enumerate(shape):
        x = arrays.take(x, axis, range(length))
    return x


def _per_channel(dy: Value) -> Value:
    return arrays.total(dy, [0, *range(2, dy.rank)], keep=False)
