"""Convolutions of any rank, and their gradients, which ONNX lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.export import arrays, winograd
from runner.export.graph import Array, Shape, Value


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
        """The gradients of the input, the weight and the bias."""
        is_simple = {*self.strides, *self.dilations, self.groups} == {1}
        if "winograd" in x.graph.rewrites and is_simple and winograd.is_faster(x, weight):
            return [*winograd.gradients(x, weight, dy, self.before), _per_channel(dy)]
        return [self.input_gradient(dy, weight, x.shape), self._weight_gradient(x, dy, weight.shape), _per_channel(dy)]

    def transposed_gradients(self, x: Value, weight: Value, dy: Value) -> list[Value]:
        """The same for the transposed convolution, in which `x` and `dy` change roles."""
        dx = _corner(self.forward(dy, weight), x.shape)
        return [dx, self._weight_gradient(dy, x, weight.shape), _per_channel(dy)]

    def input_gradient(self, dy: Value, weight: Value, input_shape: Shape) -> Value:
        reach = np.multiply(self.dilations, np.subtract(weight.shape[2:], 1))
        before = (reach - self.before).tolist()
        after = (np.add(input_shape[2:], self.before) - dy.shape[2:]).tolist()
        # Without a stride it is an ordinary convolution. ONNX Runtime is slow to mirror a large weight for that.
        is_slow = "convolution_gradients" in dy.graph.rewrites and weight.size >= dy.size
        if max(self.strides) == 1 and min(before + after) >= 0 and not is_slow:
            reverse = Convolution(self.strides, before, after, self.dilations, self.groups)
            return reverse.forward(dy, self._mirrored(weight))
        covered = np.multiply(self.strides, np.subtract(dy.shape[2:], 1)) + reach + 1
        surplus = covered - self.before - input_shape[2:]
        extra = np.clip(-surplus, 0, np.subtract(self.strides, 1))  # ONNX Runtime takes no more
        dx = dy.apply(
            "ConvTranspose",
            weight,
            strides=self.strides,
            pads=[*self.before, *np.maximum(surplus, 0).tolist()],
            output_padding=extra.tolist(),
            dilations=self.dilations,
            group=self.groups,
        )
        return arrays.pad(dx, [0] * len(extra), np.subtract(input_shape[2:], dx.shape[2:]).tolist())

    def _weight_gradient(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        """Slide `dy` over `x` as a kernel, with the samples as channels."""
        if "convolution_gradients" in x.graph.rewrites and self.groups == 1:
            return self._weight_gradient_by_product(x, dy, weight_shape)
        if "grouped_gradients" in x.graph.rewrites and self.groups > 1:
            return self._weight_gradient_by_sample(x, dy, weight_shape)
        (batch, _, *space), inputs = x.shape, weight_shape[1]
        images = arrays.swap(x.reshape(batch, self.groups, inputs, -1), 0, 2).reshape(inputs, -1, *space)
        sliding = Convolution(self.dilations, self.before, self.after, self.strides, self.groups)
        return _corner(arrays.swap(sliding.forward(images, arrays.swap(dy, 0, 1)), 0, 1), weight_shape)

    def _mirrored(self, weight: Value) -> Value:
        """Flip the kernel, and exchange input and output channels within each group."""
        outputs, inputs, *kernel = weight.shape
        grouped = weight.reshape(self.groups, outputs // self.groups, inputs, math.prod(kernel))
        return arrays.flip(grouped, [3]).transpose(0, 2, 1, 3).reshape(self.groups * inputs, -1, *kernel)

    def _weight_gradient_by_product(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        """Gather each output position's patch, and multiply. Transposing is slow, so the larger side is not."""
        (batch, inputs, *_), (outputs, _, *kernel) = x.shape, weight_shape
        padded = arrays.pad(x, self.before, self.after)
        corners = arrays.grid(dy.shape[2:], self.strides, padded.shape[2:])
        taps = arrays.grid(kernel, self.dilations, padded.shape[2:])

        def patches(pixels: Value, rows: Array, columns: Array) -> Value:
            if len(taps) == 1 and len(corners) == pixels.shape[1]:
                return pixels
            return pixels.apply("Gather", x.graph.constant(rows[:, None]) + columns, axis=1)

        # Gather copies a run of the last axis at a time, which should be long.
        if len(corners) < len(taps) * inputs or (len(taps) > 1 and inputs < batch):
            gathered = patches(_batch_last(padded), taps, corners).reshape(len(taps) * inputs, -1)
            return _batch_last(dy).reshape(outputs, -1).apply("Gemm", gathered, transB=1).reshape(*weight_shape)
        gathered = patches(padded.reshape(batch, inputs, -1).transpose(0, 2, 1), corners, taps)
        products = dy.reshape(batch, outputs, -1).apply("MatMul", gathered.reshape(batch, len(corners), -1))
        return arrays.total(products, [0]).reshape(outputs, -1, inputs).transpose(0, 2, 1).reshape(*weight_shape)

    def _weight_gradient_by_sample(self, x: Value, dy: Value, weight_shape: Shape) -> Value:
        """Like the plain form, but with each sample's groups as further groups, and a sum over the samples."""
        (batch, _, *space), (outputs, inputs, *_) = x.shape, weight_shape
        sliding = Convolution(self.dilations, self.before, self.after, self.strides, batch * self.groups)
        images = x.reshape(1, -1, *space) if inputs == 1 else arrays.swap(x.reshape(-1, inputs, *space), 0, 1)
        windows = sliding.forward(images, dy.reshape(-1, 1, *dy.shape[2:]))
        summed = arrays.total(windows.reshape(inputs, batch, outputs, *windows.shape[2:]), [1], keep=False)
        return _corner(arrays.swap(summed, 0, 1), weight_shape)


def _batch_last(x: Value) -> Value:
    """As [channels, positions, batch]."""
    return x.reshape(x.shape[0], -1).transpose(1, 0).reshape(x.shape[1], -1, x.shape[0])


def _corner(x: Value, shape: Shape) -> Value:
    """Drop the extra windows that fit where a stride left input over."""
    for axis, length in enumerate(shape):
        x = arrays.take(x, axis, range(length))
    return x


def _per_channel(dy: Value) -> Value:
    return arrays.total(dy, [0, *range(2, dy.rank)], keep=False)
