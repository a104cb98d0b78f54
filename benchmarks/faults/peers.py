"""Other tools' rules for a whole training step. Each passes a device only if it passes every tensor."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch._dynamo.utils import same

from runner.data import BatchSource
from runner.step import Step, Tensors
from tests.plugins.with_fault import FaultyExecutable
from tests.plugins.with_shipped_fault import ShippedExecutable

STEPS = 2  # as in dynamo's suite
AUTOCAST = {"bf16": torch.bfloat16, "mncore_half": torch.float16}  # the nearest that eager PyTorch has


@dataclass(frozen=True)
class References:
    float32: Tensors
    float64: Tensors
    own_precision: Tensors

    @classmethod
    def of(cls, step: Step, arithmetic: str) -> "References":
        def eager(step: Step, autocast: torch.dtype | None = None) -> Tensors:
            executable = FaultyExecutable(step, "fp32", None)
            executable._autocast, executable.computing = autocast, nullcontext  # type: ignore
            return results(executable)

        sample = {key: x.double() if x.is_floating_point() else x for key, x in step.sample.items()}
        wide = replace(step.copy(), sample=sample)
        wide.module.double()
        return cls(eager(step.copy()), eager(wide), eager(step.copy(), AUTOCAST.get(arithmetic)))


def results(executable: FaultyExecutable | ShippedExecutable) -> Tensors:
    """The outputs and gradients of the last step, and the weights after it."""
    *_, outcome = executable.run(BatchSource.repeating(executable.step.sample), STEPS)
    found = {f"gradient of {name}": x for name, x in executable.gradients.items()}
    found |= outcome.outputs | executable.live_state().weights
    return {name: x for name, x in found.items() if x.is_floating_point()}


def dynamo(actual: Tensor, name: str, references: References) -> bool:
    eager = references.own_precision[name].float()
    return same(eager, actual, references.float64[name], tol=1e-2, log_error=lambda *_: None)


def correlation(actual: Tensor, name: str, references: References) -> bool:
    """A tensor that is close in absolute terms passes, since zeros and single numbers have no correlation."""
    expected = references.float32[name]
    if actual.numel() == 1:
        return torch.allclose(actual, expected, 1e-2, 1e-2)
    pair = torch.stack([actual.flatten(), expected.flatten()]).double()
    return torch.allclose(actual, expected, 1e-2, 1e-6) or bool(pair.corrcoef()[0, 1] >= 0.99)


def allclose(tolerance: float) -> Callable[[Tensor, str, References], bool]:
    return lambda actual, name, references: torch.allclose(actual, references.float32[name], tolerance, tolerance)


RULES = {
    "dynamo's `same`": dynamo,
    "correlation of 0.99": correlation,
    "`allclose` at 1e-2": allclose(1e-2),
    "`allclose` at 1e-4": allclose(1e-4),
}


def accusing(actual: Tensors, references: References) -> list[str]:
    return [
        rule for rule, passes in RULES.items() if not all(passes(x, name, references) for name, x in actual.items())
    ]
