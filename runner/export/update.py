"""The optimizer's update as graph nodes, formula for formula as in torch.optim."""

import inspect
from collections.abc import Callable, Mapping

import numpy as np

from runner.export import arrays
from runner.export.graph import Value
from runner.origins import Origin
from runner.protocol.optimizer import Optimizer
from runner.step import slot_name

# Takes a parameter, its gradient and its slots; returns the new parameter and the new slots.
Rule = Callable[[Value, Value, list[Value]], list[Value]]


def update(
    optimizer: Optimizer, state: Mapping[str, Value], gradients: Mapping[str, Value], rate: Value, step: Value
) -> dict[str, Value]:
    """The next value of each parameter that has a gradient, and of its slots."""
    graph = rate.graph
    make_rule = {"sgd": _sgd, "adamw": _adamw}[optimizer.name]
    source = f"{inspect.getfile(make_rule)}:{make_rule.__code__.co_firstlineno}"
    with graph.at(Origin("", "update", source)):
        dtypes = dict.fromkeys(state[name].dtype for name in gradients)
        rules = {dtype: make_rule(optimizer, rate.cast(dtype), step) for dtype in dtypes}
    updated: dict[str, Value] = {}
    for name, gradient in gradients.items():
        slots = [slot_name(name, slot) for slot in optimizer.slots]
        with graph.at(Origin(name.rpartition(".")[0], "update", source)):
            values = rules[state[name].dtype](state[name], gradient, [state[slot] for slot in slots])
        updated.update(zip([name, *slots], values, strict=True))
    return updated


def clipped(gradients: Mapping[str, Value], max_norm: float) -> tuple[dict[str, Value], Value]:
    """Also returns the norm before clipping."""
    squares = [arrays.total(g * g, range(g.rank), keep=False) for g in gradients.values()]
    widest = np.result_type(*(square.dtype for square in squares))
    first, *others = (square.cast(widest) for square in squares)
    norm = first.apply("Sum", *others).apply("Sqrt")
    scale = (max_norm / (norm + 1e-6)).apply("Min", 1.0)
    return {name: gradient * scale.cast(gradient.dtype) for name, gradient in gradients.items()}, norm


def _sgd(optimizer: Optimizer, rate: Value, step: Value) -> Rule:
    def rule(parameter: Value, gradient: Value, slots: list[Value]) -> list[Value]:
        if decay := optimizer.decay(parameter.rank):
            gradient += parameter * decay
        if not slots:
            return [parameter - gradient * rate]
        velocity = slots[0] * optimizer.momentum + gradient
        return [parameter - velocity * rate, velocity]

    return rule


def _adamw(optimizer: Optimizer, rate: Value, step: Value) -> Rule:
    def bias_correction(beta: float) -> Value:
        # In float64, because 1 - 0.999^t cancels.
        return (1 - step.graph.op("Pow", beta, step.cast(np.float64) + 1)).cast(rate.dtype)

    step_size = rate / bias_correction(optimizer.beta1)
    root_correction = bias_correction(optimizer.beta2).apply("Sqrt")

    def rule(parameter: Value, gradient: Value, slots: list[Value]) -> list[Value]:
        if decay := optimizer.decay(parameter.rank):
            parameter *= 1 - rate * decay
        first = slots[0] * optimizer.beta1 + gradient * (1 - optimizer.beta1)
        second = slots[1] * optimizer.beta2 + gradient * gradient * (1 - optimizer.beta2)
        return [parameter - first * step_size / (second.apply("Sqrt") / root_correction + optimizer.eps), first, second]

    return rule
