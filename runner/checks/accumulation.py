"""`accumulation`: whether the mean of the micro-batches' losses is the loss of their rows taken together.

It is not for a mean over the labelled tokens, for a sum, or where the rows of a batch are each other's negatives.
"""

from __future__ import annotations

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from runner.checks.given import Given
from runner.checks.judging import Finding
from runner.devices.deterministic import without_randomness
from runner.errors import describe
from runner.measuring import measure, ratio
from runner.protocol.result import Check
from runner.reference import Reference
from runner.reference.rounding import format_of
from runner.step import Step, Tensors, assign, joined, snapshot

LIMIT = 1e-4  # as for any output


def check(given: Given) -> Finding:
    return Finding(_compare_pairs(given.reference))


def _compare_pairs(reference: Reference) -> Check:
    """In eager PyTorch, on each pair of neighbours and without gradients, since the whole batch may not fit."""
    if reference.stays_random or reference.traits.drifts:
        return Check.not_run("the model gives another loss in each call")
    step = without_randomness(reference.copy())
    for module in step.module.modules():
        if isinstance(module, _BatchNorm):  # which is known to see one micro-batch at a time
            module.eval()
    buffers = snapshot(step.buffers())

    def loss_of(batch: Tensors) -> float:
        assign(step.weights(), buffers)
        return float(reference.call(step, batch, torch.no_grad())["loss"])

    parts, limit = step.split(step.sample), max(LIMIT, format_of(step, "fp32").floor)
    losses, largest = [loss_of(part) for part in parts], 0.0
    for number, (one, other) in enumerate(zip(parts, parts[1:]), start=1):
        try:
            together = loss_of(joined([one, other]))
        except Exception as error:
            return Check.not_run(f"the model fails on two micro-batches at once: {describe(error)}")
        apart = (losses[number - 1] + losses[number]) / 2
        difference = ratio(abs(apart - together), max(abs(together), *map(abs, losses)))
        if difference > limit:
            reason = (
                f"micro-batches {number} and {number + 1} have a mean loss of {apart:.5g} apart and {together:.5g} "
                f"together, in eager PyTorch.{_worst_gradient(reference, step, [one, other])} So the update is not "
                "that of one large batch. Make the loss a mean over rows, as by dividing a sum over tokens by a fixed "
                "number for each row"
            )
            return Check(False, difference, limit, reason)
        largest = max(largest, difference)
    return Check(True, largest, limit, "how far the loss of two micro-batches together is from their mean")


def _worst_gradient(reference: Reference, step: Step, pair: list[Tensors]) -> str:
    """A sentence, unless the gradients of both micro-batches together do not fit in memory."""

    def gradients_of(batches: list[Tensors]) -> Tensors:
        step.module.zero_grad(set_to_none=True)
        for batch in batches:
            (reference.call(step, batch)["loss"] / len(batches)).backward()
        return {name: p.grad for name, p in step.trainable().items() if p.grad is not None}

    try:
        apart, together = gradients_of(pair), gradients_of([joined(pair)])
    except (MemoryError, RuntimeError):
        return ""
    measured = {name: measure(x, together[name]) for name, x in apart.items() if name in together}
    name = max(measured, key=lambda each: measured[each].distance)
    return f" The gradient of {name} is off by {measured[name].error:.3g} of its size."
