"""The arithmetic of batch and layer normalization that ONNX lacks, or defines otherwise than torch."""

from collections.abc import Sequence

from runner.export import arrays
from runner.export.graph import Value


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Mean and biased variance. Two passes, because E[x^2] - E[x]^2 cancels in float32."""
    mean = arrays.mean(x, axes)
    centred = x - mean
    return mean, arrays.mean(centred * centred, axes)


def channel_moments(x: Value) -> tuple[Value, Value]:
    """The same as vectors. It centres `x` as the gradient does, so that the runtime does that once for both."""
    axes = [0, *range(2, x.rank)]
    mean = arrays.mean(x, axes, keep=False)
    centred = x - arrays.along(mean, 1, x.rank)
    return mean, arrays.mean(centred * centred, axes, keep=False)


def inverse_deviation(variance: Value, eps: float) -> Value:
    return 1 / (variance + eps).apply("Sqrt")


def batch_norm_gradients(
    dy: Value, x: Value, weight: Value | None, mean: Value, inverse_deviation: Value, training: bool
) -> list[Value]:
    """Returns those of the input, the weight and the bias. In training the moments depend on `x` too."""
    axes, count = [0, *range(2, x.rank)], x.size / x.shape[1]
    gain = arrays.along(inverse_deviation * weight if weight else inverse_deviation, 1, x.rank)
    inverse_deviation = arrays.along(inverse_deviation, 1, x.rank)
    centred = x - arrays.along(mean, 1, x.rank)
    d_bias = arrays.total(dy, axes)
    d_weight = arrays.total(dy * centred, axes) * inverse_deviation
    if training:
        dy = dy - d_bias / count - centred * (d_weight * inverse_deviation / count)
    return [dy * gain, d_weight.reshape(-1), d_bias.reshape(-1)]


def layer_norm_gradients(
    dy: Value, x: Value, weight: Value | None, mean: Value, inverse_deviation: Value, rank: int
) -> list[Value]:
    """Returns those of the input, the weight and the bias, where the last `rank` axes are normalized."""
    outer, inner = range(x.rank - rank), range(x.rank - rank, x.rank)
    normalized = (x - mean) * inverse_deviation
    weighted = dy * weight if weight else dy
    centred = weighted - arrays.mean(weighted, inner) - normalized * arrays.mean(weighted * normalized, inner)
    return [centred * inverse_deviation, *(arrays.total(part, outer, keep=False) for part in (dy * normalized, dy))]


def running_moments(running: Sequence[Value], batch: Sequence[Value], count: int, momentum: float) -> list[Value]:
    """torch's update, which unlike ONNX's takes the unbiased variance, and `momentum` as the new value's share."""
    shares = (momentum, momentum * count / max(count - 1, 1))
    triples = zip(running, batch, shares, strict=True)
    return [old * (1 - momentum) + new.reshape(-1) * share for old, new, share in triples]
