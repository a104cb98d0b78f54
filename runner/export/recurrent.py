"""Backpropagation through time for one direction of one LSTM layer, whose forward pass is a single ONNX node."""

from dataclasses import dataclass

from runner.export import arrays
from runner.export.graph import Value


@dataclass(frozen=True)
class Lstm:
    """The operands, or their gradients. Gates are in ONNX's order: input, output, forget, cell."""

    x: Value  # [time, batch, inputs]
    input_weight: Value  # [4 * hidden, inputs]
    hidden_weight: Value  # [4 * hidden, hidden]
    bias: Value  # [4 * hidden]
    h0: Value  # [batch, hidden]
    c0: Value

    def forward(self) -> list[Value]:
        """Every hidden state, the last one, and the last cell state."""
        steps, (batch, hidden) = self.x.shape[0], self.h0.shape
        both_biases = arrays.pad(self.bias, [0], [4 * hidden])
        operands = (self.input_weight, self.hidden_weight, both_biases, self.h0, self.c0)
        w, r, b, h0, c0 = (value.reshape(1, *value.shape) for value in operands)
        y, h, c = self.x.graph.multi("LSTM", 3, self.x, w, r, b, None, h0, c0, hidden_size=hidden)
        return [y.reshape(steps, batch, hidden), h.reshape(batch, hidden), c.reshape(batch, hidden)]

    def gradients(self, y: Value, dy: Value, dh: Value, dc: Value) -> "Lstm":
        """Given the hidden states, the gates of all steps are recomputed at once. Only the recurrences are unrolled."""
        steps, batch, hidden = y.shape
        h_before = _shifted(self.h0, y)
        summed = _times_transposed(self.x, self.input_weight) + _times_transposed(h_before, self.hidden_weight)
        *gates, candidate = arrays.split(summed + self.bias, [hidden] * 4, 2)
        (i, o, f), g = (gate.apply("Sigmoid") for gate in gates), candidate.apply("Tanh")

        cells = [self.c0]
        for kept, written in zip(_steps(f), _steps(i * g), strict=True):
            cells.append(cells[-1] * kept + written)
        c = arrays.concat(cells[1:], 0)
        squashed = c.apply("Tanh")
        h_by_c = o * (1 - squashed * squashed)
        slopes = [g * i * (1 - i), squashed * o * (1 - o), _shifted(self.c0, c) * f * (1 - f), i * (1 - g * g)]

        d_gates = []
        per_step = zip(*map(_steps, (dy, h_by_c, arrays.concat(slopes, 2), f)), strict=True)
        for d_output, through_output, slope, kept in reversed(list(per_step)):
            dh += d_output
            dc += dh * through_output
            d_gates.append(arrays.concat([dc, dh, dc, dc], 2) * slope)
            dh, dc = d_gates[-1].apply("MatMul", self.hidden_weight), dc * kept

        rows = arrays.concat(d_gates[::-1], 0).reshape(steps * batch, -1)
        return Lstm(
            rows.apply("MatMul", self.input_weight).reshape(*self.x.shape),
            rows.apply("Gemm", self.x.reshape(steps * batch, -1), transA=1),
            rows.apply("Gemm", h_before.reshape(steps * batch, -1), transA=1),
            arrays.total(rows, [0], keep=False),
            dh.reshape(batch, hidden),
            dc.reshape(batch, hidden),
        )


def _steps(sequence: Value) -> list[Value]:
    return arrays.split(sequence, [1] * sequence.shape[0], 0)


def _shifted(first: Value, sequence: Value) -> Value:
    """What each step starts from."""
    return arrays.take(arrays.concat([first.reshape(1, *first.shape), sequence], 0), 0, range(sequence.shape[0]))


def _times_transposed(x: Value, weight: Value) -> Value:
    return x.apply("MatMul", weight.transpose(1, 0))
