"""Gradients of the operators that work element by element."""

import math
from collections.abc import Callable
from typing import Any

from runner.export.arrays import sum_to
from runner.export.graph import Node, Value
from runner.export.legacy.gradients.table import GRADIENTS, Gradients, Rule, differentiates, operands


def _step(condition: Value, like: Value) -> Value:
    return condition.cast(like.dtype)


def _gelu(x: Value, y: Value, approximate: bytes = b"none") -> Value:
    if approximate == b"none":
        return (x * math.sqrt(0.5)).apply("Erf") * 0.5 + 0.5 + x * (x * x * -0.5).apply("Exp") / math.sqrt(math.tau)
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = (x * (x * x * cubic + 1) * scale).apply("Tanh")
    return (tanh + 1 + x * (1 - tanh * tanh) * (x * x * (3 * cubic) + 1) * scale) * 0.5


def _selu(x: Value, y: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return (x > 0).where(gamma, y + alpha * gamma)


# The derivative of y = f(x), from x, y and the node's attributes.
_SLOPES: dict[str, Any] = {
    "Abs": lambda x, y: x.apply("Sign"),
    "Atan": lambda x, y: 1 / (x * x + 1),
    "Celu": lambda x, y, alpha=1.0: (x > 0).where(1, y / alpha + 1),
    "Cos": lambda x, y: -x.apply("Sin"),
    "Elu": lambda x, y, alpha=1.0: (x > 0).where(1, y + alpha),
    "Erf": lambda x, y: (-x * x).apply("Exp") * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y: y,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, y, alpha=0.2, beta=0.5: _step((y > 0) & (y < 1), y) * alpha,
    "HardSwish": lambda x, y: (x < 3).where((x / 3 + 0.5) * _step(x > -3, x), 1),
    "LeakyRelu": lambda x, y, alpha=0.01: _step(x > 0, x) * (1 - alpha) + alpha,
    "Log": lambda x, y: 1 / x,
    "Neg": lambda x, y: -1,
    "Reciprocal": lambda x, y: -y * y,
    "Relu": lambda x, y: _step(y > 0, y),
    "Selu": _selu,
    "Sigmoid": lambda x, y: y * (1 - y),
    "Sin": lambda x, y: x.apply("Cos"),
    "Softplus": lambda x, y: x.apply("Sigmoid"),
    "Sqrt": lambda x, y: 0.5 / y,
    "Tan": lambda x, y: y * y + 1,
    "Tanh": lambda x, y: 1 - y * y,
    **dict.fromkeys(["Ceil", "Floor", "Round", "Sign"], lambda x, y: 0),
}


def _unary(slope: Callable[..., Value | float]) -> Rule:
    return lambda node, dy: [dy * slope(node.inputs[0], node.outputs[0], **node.attributes)]


def _broadcasting(partials: Callable[..., Gradients]) -> Rule:
    """`partials` gives gradients in the result's shape, from dy, y and the inputs."""

    def rule(node: Node, dy: Value) -> Gradients:
        full = partials(dy, node.outputs[0], *node.inputs)
        return [sum_to(dx, x.shape) if x and dx else None for x, dx in zip(node.inputs, full, strict=True)]

    return rule


def _power(dy: Value, y: Value, base: Value, exponent: Value) -> Gradients:
    exponent = exponent.cast(base.dtype)
    return [dy * exponent * base.apply("Pow", exponent - 1), dy * y * (base > 0).where(base, 1).apply("Log")]


def _extreme(dy: Value, y: Value, *inputs: Value) -> Gradients:
    """torch splits the gradient among ties."""
    winners = [_step(x.apply("Equal", y), y) for x in inputs]
    share = dy / sum(winners[1:], winners[0])
    return [share * winner for winner in winners]


GRADIENTS |= {operator: _unary(slope) for operator, slope in _SLOPES.items()}
GRADIENTS |= {
    "Add": _broadcasting(lambda dy, y, a, b: [dy, dy]),
    "Sub": _broadcasting(lambda dy, y, a, b: [dy, -dy]),
    "Mul": _broadcasting(lambda dy, y, a, b: [dy * b, dy * a]),
    "Div": _broadcasting(lambda dy, y, a, b: [dy / b, -dy * y / b]),
    "Pow": _broadcasting(_power),
    "Max": _broadcasting(_extreme),
    "Min": _broadcasting(_extreme),
    "Where": _broadcasting(lambda dy, y, chosen, a, b: [None, chosen.where(dy, 0), chosen.where(0, dy)]),
    "PRelu": _broadcasting(lambda dy, y, x, slope: [(x > 0).where(dy, dy * slope), dy * x.apply("Min", 0.0)]),
}


@differentiates("Clip")
def clip(node: Node, dy: Value) -> Gradients:
    (x, low, high), y = operands(node, 3), node.outputs[0]
    bounds = [sum_to(dy * _step(beyond, x), ()) if beyond else None for beyond in (low and x < low, high and x > high)]
    return [dy * _step(x.apply("Equal", y), x), *bounds]


@differentiates("Cast")
def cast(node: Node, dy: Value) -> Gradients:
    return [dy.cast(operands(node, 1)[0].dtype)]
