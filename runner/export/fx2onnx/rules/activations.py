"""Activations. torch decomposes these into Where, which in ONNX Runtime is several times as slow as a product."""

from runner.export.fx2onnx.rules.table import Site, aten, lowers
from runner.export.graph import Value


@lowers(aten.relu)
def relu(site: Site, x: Value) -> Value:
    return x.apply("Relu") if x.dtype.kind == "f" else x.apply("Max", 0)  # ONNX Runtime lacks Relu for int64


@lowers(aten.gelu)
def gelu(site: Site, x: Value, approximate: str) -> Value:
    return x.apply("Gelu", approximate=approximate)


@lowers(aten.leaky_relu)
def leaky_relu(site: Site, x: Value, slope: float) -> Value:
    return x.apply("LeakyRelu", alpha=float(slope))


@lowers(aten.threshold_backward)
def threshold_backward(site: Site, dy: Value, x: Value, threshold: float) -> Value:
    return dy * (x > threshold).cast(site.dtype)


@lowers(aten.leaky_relu_backward)
def leaky_relu_backward(site: Site, dy: Value, x: Value, slope: float, x_is_result: bool) -> Value:
    return dy * ((x > 0).cast(site.dtype) * (1 - slope) + slope)


@lowers(aten.hardtanh_backward)
def hardtanh_backward(site: Site, dy: Value, x: Value, low: float, high: float) -> Value:
    return dy * _between(x, low, high)


@lowers(aten.hardsigmoid_backward)
def hardsigmoid_backward(site: Site, dy: Value, x: Value) -> Value:
    return dy * _between(x, -3, 3) / 6


@lowers(aten.hardswish_backward)
def hardswish_backward(site: Site, dy: Value, x: Value) -> Value:
    # The slope of x * hardsigmoid(x).
    return dy * (x.apply("HardSigmoid", alpha=1 / 6, beta=0.5) + x * _between(x, -3, 3) / 6)


def _between(x: Value, low: float, high: float) -> Value:
    return ((x > low) & (x < high)).cast(x.dtype)
