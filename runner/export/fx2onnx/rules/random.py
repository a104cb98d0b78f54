"""Operators that draw random numbers."""

from typing import Any

from runner.export.fx2onnx.rules.table import Site, aten, lowers
from runner.export.graph import Value


@lowers(aten.rand, aten.rand_like)
def standard_uniform(site: Site, *_: Any) -> Value:
    return site.promote(site.randomness.uniform(site.shape))


@lowers(aten.uniform)
def uniform(site: Site, like: Value, low: float, high: float, generator: Any) -> Value:
    return standard_uniform(site) * (high - low) + low


@lowers(aten.randn, aten.randn_like)
def standard_normal(site: Site, *_: Any) -> Value:
    return site.promote(site.randomness.normal(site.shape))


@lowers(aten.normal_functional)
def normal(site: Site, like: Value, mean: float, deviation: float, generator: Any) -> Value:
    return standard_normal(site) * deviation + mean


@lowers(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(site: Site, like: Value, probability: Value | float, generator: Any) -> Value:
    return site.promote(site.randomness.bernoulli(site.shape, probability))


@lowers(aten.bernoulli.default)
def bernoulli_of_each(site: Site, probability: Value, generator: Any) -> Value:
    return bernoulli(site, probability, probability, generator)


@lowers(aten.native_dropout)
def dropout(site: Site, x: Value, probability: float, training: bool | None) -> list[Value]:
    keep = 1 if training is False else 1 - probability
    drawn = site.promote(site.randomness.bernoulli(x.shape, keep))
    site.randomness.has_dropped = True
    return [x * (drawn / (keep or 1)), drawn > 0]


@lowers(aten.native_dropout_backward)
def dropout_backward(site: Site, dy: Value, kept: Value, scale: float) -> Value:
    """A dropout that is switched off has no scale. A mask that the model brings itself always has."""
    randomness, factor = site.randomness, site.promote(scale)
    return dy * site.promote(kept) * (randomness.enabled.where(factor, 1) if randomness.has_dropped else factor)
