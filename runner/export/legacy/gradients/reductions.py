"""Gradients of the operators that combine elements along axes, matrix products and losses among them."""

from collections.abc import Callable

import numpy as np

from runner.export import arrays
from runner.export.graph import Node, Unsupported, Value
from runner.export.legacy.gradients.table import GRADIENTS, Gradients, Rule, differentiates, operands


def _reduction(partial: Callable[[Value, Value, Value, list[int]], Value]) -> Rule:
    """`partial` takes dy and y with the reduced axes kept, x, and the axes."""

    def rule(node: Node, dy: Value) -> Gradients:
        x, given = operands(node, 2)
        axes = (given.static().reshape(-1) % x.rank).tolist() if given else list(range(x.rank))
        kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
        return [partial(dy.reshape(*kept), node.outputs[0].reshape(*kept), x, axes).expand(*x.shape)]

    return rule


def _extreme(dy: Value, y: Value, x: Value, axes: list[int]) -> Value:
    winners = x.apply("Equal", y).cast(x.dtype)
    return winners * (dy / arrays.total(winners, axes))


GRADIENTS |= {
    "ReduceSum": _reduction(lambda dy, y, x, axes: dy),
    "ReduceMean": _reduction(lambda dy, y, x, axes: dy * (y.size / x.size)),
    "ReduceMax": _reduction(_extreme),
    "ReduceMin": _reduction(_extreme),
    "ReduceL1": _reduction(lambda dy, y, x, axes: dy * x.apply("Sign")),
    "ReduceL2": _reduction(lambda dy, y, x, axes: x * (y > 0).where(dy / y, 0)),
    "ReduceLogSumExp": _reduction(lambda dy, y, x, axes: dy * (x - y).apply("Exp")),
}


@differentiates("CumSum")
def cumulative_sum(node: Node, dy: Value) -> Gradients:
    mirrored = node.attributes | {"reverse": 1 - node.attributes.get("reverse", 0)}
    return [dy.apply("CumSum", node.inputs[1], **mirrored)]


@differentiates("Softmax")
def softmax(node: Node, dy: Value) -> Gradients:
    y = node.outputs[0]
    return [y * (dy - arrays.total(dy * y, [node.attributes.get("axis", -1)]))]


@differentiates("LogSoftmax")
def log_softmax(node: Node, dy: Value) -> Gradients:
    return [dy - node.outputs[0].apply("Exp") * arrays.total(dy, [node.attributes.get("axis", -1)])]


@differentiates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def classification_loss(node: Node, dy: Value) -> Gradients:
    scores, labels, class_weights = operands(node, 3)
    counted = ~labels.apply("Equal", node.attributes.get("ignore_index", -1))
    weights = counted.cast(scores.dtype)
    if class_weights:
        weights *= class_weights.apply("Gather", counted.where(labels, 0))
    if node.attributes.get("reduction", b"mean") == b"mean":
        weights /= arrays.sum_to(weights, ())
    column = (scores.shape[0], 1, *scores.shape[2:])
    classes = arrays.along(scores.graph.constant(np.arange(scores.shape[1]), labels.dtype), 1, scores.rank)
    slope = -labels.reshape(*column).apply("Equal", classes).cast(scores.dtype)
    if node.operator == "SoftmaxCrossEntropyLoss":
        slope += scores.apply("Softmax", axis=1)
    return [slope * (dy * weights).reshape(*column)]


@differentiates("MatMul")
def matrix_product(node: Node, dy: Value) -> Gradients:
    a, b = operands(node, 2)
    left = a.reshape(1, -1) if a.rank == 1 else a
    right = b.reshape(-1, 1) if b.rank == 1 else b
    if right.rank == 2:  # a linear layer: one large product, not one for each sample
        left = left.reshape(-1, left.shape[-1])
    dy = dy.reshape(*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    d_left, d_right = dy.apply("MatMul", arrays.swap(right, -1, -2)), arrays.swap(left, -1, -2).apply("MatMul", dy)
    return [arrays.sum_to(d_left, left.shape).reshape(*a.shape), arrays.sum_to(d_right, right.shape).reshape(*b.shape)]


@differentiates("Gemm")
def general_product(node: Node, dy: Value) -> Gradients:
    a, b, c = operands(node, 3)
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    flip_a, flip_b = (node.attributes.get(name, 0) for name in ("transA", "transB"))

    def product(left: Value, flip_left: int, right: Value, flip_right: int) -> Value:
        return left.apply("Gemm", right, transA=flip_left, transB=flip_right, alpha=alpha)

    da = product(b, flip_b, dy, 1) if flip_a else product(dy, 0, b, 1 - flip_b)
    db = product(dy, 1, a, flip_a) if flip_b else product(a, 1 - flip_a, dy, 0)
    return [da, db, arrays.sum_to(dy, c.shape) * beta if c else None]


@differentiates("Einsum")
def einsum(node: Node, dy: Value) -> Gradients:
    given, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    terms, inputs = given.split(","), operands(node, len(node.inputs))
    if not arrow or any(term.count(letter) > 1 for term in terms for letter in term.replace(".", "")):
        raise Unsupported("there is no rule for the gradient of a diagonal, or of an equation without '->'")

    def gradient(index: int) -> Value:
        x, term = inputs[index], terms[index]
        others = [result, *terms[:index], *terms[index + 1 :]]
        # An axis that only this operand has was summed, so its gradient is a broadcast.
        shared = "".join(letter for letter in term if letter in "".join(others))
        dx = dy.apply("Einsum", *inputs[:index], *inputs[index + 1 :], equation=f"{','.join(others)}->{shared}")
        lone = [axis if "." not in term[:axis] else axis - len(term) for axis, c in enumerate(term) if c not in shared]
        dx = dx.apply("Unsqueeze", lone) if lone else dx
        return arrays.sum_to(dx.expand(*np.broadcast_shapes(dx.shape, x.shape)), x.shape)

    return [gradient(index) for index in range(len(inputs))]
