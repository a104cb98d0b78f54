"""Keep each LSTM layer as one operator while tracing. torch would unroll it, and spend minutes on a deep stack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.recomputation import RecomputedMode

# Only ever traced, so they have shapes and a derivative but no kernel. The operands are those of `recurrent.Lstm`.
_library = torch.library.Library("runner", "DEF")
_library.define("lstm(Tensor[] operands) -> (Tensor, Tensor, Tensor)")
_library.define("lstm_backward(Tensor[] operands, Tensor y, Tensor dy, Tensor dh, Tensor dc) -> Tensor[]")
LSTM, LSTM_BACKWARD = torch.ops.runner.lstm, torch.ops.runner.lstm_backward


@torch.library.register_fake("runner::lstm", lib=_library)
def _shapes(operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    x, *_, c0 = operands
    return x.new_empty(len(x), *c0.shape), x.new_empty(c0.shape), x.new_empty(c0.shape)


@torch.library.register_fake("runner::lstm_backward", lib=_library)
def _gradient_shapes(operands: Sequence[Tensor], *_: Tensor) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands]


def _backward(context: Any, *gradients: Tensor) -> list[Tensor]:
    *operands, y = context.saved_tensors  # which a checkpoint gives only once
    return LSTM_BACKWARD(operands, y, *gradients)


torch.library.register_autograd(
    "runner::lstm",
    _backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0], output[0]),
    lib=_library,
)


class WholeLstmLayers(RecomputedMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Packed sequences and projections, which ONNX's operator lacks, are left to be unrolled.
        if func is torch.lstm and not isinstance(args[1], Tensor) and args[1][0].shape == args[1][1].shape:
            return _stack_of_layers(*args)
        return func(*args, **(kwargs or {}))


def _stack_of_layers(x: Tensor, initial: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> Any:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions, count = (2 if bidirectional else 1), (4 if has_biases else 2)
    x = x.transpose(0, 1) if batch_first else x
    last_states: list[list[Tensor]] = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, training) if layer else x
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            w, r, *biases = weights[index * count :][:count]
            bias = biases[0] + biases[1] if biases else w.new_zeros(len(w))
            in_onnx_order = [torch.cat([i, o, f, g]) for i, f, g, o in (part.chunk(4) for part in (w, r, bias))]
            y, *last = LSTM([x.flip(0) if backwards else x, *in_onnx_order, initial[0][index], initial[1][index]])
            outputs.append(y.flip(0) if backwards else y)
            last_states.append(last)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last_states, strict=True))
