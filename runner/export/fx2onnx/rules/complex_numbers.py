"""Complex tensors, as rotary embeddings use them. ONNX has no complex arithmetic, so each is two real tensors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

from runner.export import arrays
from runner.export.fx2onnx.rules import layout
from runner.export.fx2onnx.rules.table import Rule, Site, aten, lowers, prims
from runner.export.graph import Unsupported, Value

# Besides those of layout.py, the operators that treat the real and the imaginary part alike.
LINEAR = {aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.index, aten.index_select, aten.embedding, aten.gather}
LINEAR |= {aten._to_copy, prims.convert_element_type}
# These are linear only if the number at this position is zero.
FILLS = {aten.full: 1, aten.full_like: 1, aten.fill: 1, aten.constant_pad_nd: 2, aten.scalar_tensor: 0}
FILLS |= {aten.eye: 0, aten.linspace: 2}


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value
    pairs: Value | None = field(default=None, compare=False)  # if it came as one tensor

    @classmethod
    def of(cls, pairs: Value) -> "Complex":
        real, imaginary = (pairs.apply("Gather", np.array(part, np.int64), axis=-1) for part in (0, 1))
        return cls(real, imaginary, pairs)

    def stacked(self) -> Value:
        return self.pairs or arrays.concat([x.reshape(*x.shape, 1) for x in (self.real, self.imaginary)], -1)


def lower_complex(rule: Rule, site: Site, operands: list[Any]) -> Any:
    """For a call with a complex operand or result."""
    operator = site.node.target.overloadpacket  # type: ignore[union-attr]
    if rule.__module__ == __name__:
        return rule(site, *operands)
    if operator is aten.mul:
        x, y = (_as_complex(site, each) for each in operands)
        return Complex(x.real * y.real - x.imaginary * y.imaginary, x.real * y.imaginary + x.imaginary * y.real)
    is_linear = operator in LINEAR or rule.__module__ == layout.__name__
    fills = operator in FILLS and operands[FILLS[operator]] != 0 and not isinstance(operands[FILLS[operator]], Complex)
    if not is_linear or fills or (operator in (aten.add, aten.sub) and isinstance(operands[2], complex)):
        raise Unsupported("it has no rule for complex numbers")
    if operator in (aten.add, aten.sub):
        operands = [*(_as_complex(site, each) for each in operands[:2]), *operands[2:]]
    real = rule(site, *tree_map(lambda x: x.real if isinstance(x, Complex) else x, operands))
    traced = site.node.meta["val"]
    if not isinstance(real, list) and not traced.is_complex():  # a cast to a real type
        if site.dtype == bool:
            raise Unsupported("it has no rule for complex numbers")
        return real
    imaginary = rule(site, *tree_map(_imaginary_part, operands))
    return list(map(Complex, real, imaginary)) if isinstance(real, list) else Complex(real, imaginary)


def _imaginary_part(operand: Any) -> Any:
    if isinstance(operand, Value) and operand.dtype.kind == "f":  # an integer tensor is an index
        return operand.graph.full(operand.shape, 0, operand.dtype)
    return operand.imaginary if isinstance(operand, Complex) else operand


def _as_complex(site: Site, x: Complex | Value | complex) -> Complex:
    if isinstance(x, Value):
        return Complex(site.promote(x), site.graph.full(x.shape, 0, site.dtype))
    parts = (x.real, x.imaginary) if isinstance(x, Complex) else (x.real, x.imag)
    return Complex(site.promote(parts[0]), site.promote(parts[1]))


@lowers(aten.view_as_complex)
def from_pairs(site: Site, pairs: Value) -> Complex:
    return Complex.of(pairs)


@lowers(aten.view_as_real)
def to_pairs(site: Site, x: Complex) -> Value:
    return x.stacked()


@lowers(aten.complex)
def from_parts(site: Site, real: Value, imaginary: Value) -> Complex:
    return Complex(real.expand(*site.shape), imaginary.expand(*site.shape))


@lowers(aten._conj, aten._conj_physical)
def conjugate(site: Site, x: Complex | complex) -> Complex:
    x = _as_complex(site, x)
    return Complex(x.real, -x.imaginary)
