"""What a caller of the Python API may pass as a module, a sample and an optimizer."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import InvalidInput, raising
from runner.protocol.optimizer import Optimizer
from runner.step import Step, Tensors, tensors_only
from runner.tasks.outputs import named_outputs, output_names

Sample = Mapping[str, Tensor] | Sequence[Tensor] | Tensor
POSITIONAL = "input_"  # followed by its position, it names an argument that has no keyword


class Plain(nn.Module):
    """Gives any module with tensors in and out the form of a Step's module."""

    def __init__(self, network: nn.Module, by_position: bool, *, adds_loss: bool = False) -> None:
        super().__init__()
        self.network, self.by_position, self.adds_loss = network, by_position, adds_loss

    def call(self, batch: Tensors) -> Any:
        if self.by_position:
            return self.network(*(batch[f"{POSITIONAL}{number}"] for number in range(len(batch))))
        return self.network(**batch)

    def forward(self, **batch: Tensor) -> Tensors:
        outputs = named_outputs(self.call(batch))
        if self.adds_loss and self.training and "loss" not in outputs:
            distances = [_distance_to_wave(x) for x in outputs.values() if x.is_floating_point()]
            outputs = {**outputs, "loss": torch.stack(distances).sum()}
        return outputs


def _distance_to_wave(x: Tensor) -> Tensor:
    """Each element has a target of its own, so that no two get the same gradient."""
    targets = (torch.arange(x.numel(), device=x.device) % 97).float().sin().reshape(x.shape)
    return (x.float() - targets).square().mean()


@contextmanager
def outside_callers_modes() -> Iterator[None]:
    """Inference mode would leave the checks without gradients, and autocast would change the reference."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def as_batch(sample: Sample) -> Tensors:
    tensors = [sample] if isinstance(sample, Tensor) else sample
    if isinstance(tensors, list | tuple):
        tensors = {f"{POSITIONAL}{number}": x for number, x in enumerate(tensors)}
    if not isinstance(tensors, Mapping):
        raise InvalidInput("expected a tensor, a tuple of tensors, or a mapping from names to tensors")
    return {name: tensor.cpu() for name, tensor in tensors_only(tensors, "the argument").items()}


def returned_names(step: Step) -> Any:
    """How the tensors that the step's Plain module returns are nested."""
    plain: Any = step.copy().module
    with raising(InvalidInput, "the model fails in eager PyTorch"), torch.random.fork_rng(devices=[]):
        return output_names(plain.call(copy.deepcopy(step.sample)))


def lacks_loss(step: Step) -> bool:
    """Whether the step's Plain module has to make one up."""
    plain: Any = step.copy().module
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        return "loss" not in named_outputs(plain.call(copy.deepcopy(step.sample)))


def as_optimizer(given: Optimizer | Mapping[str, Any] | None) -> Optimizer | None:
    if given is None:
        return None
    if not isinstance(given, (Optimizer, Mapping)):
        raise InvalidInput('each device brings its own optimizer, so give it as data: runner.Optimizer("sgd", lr=0.1)')
    try:
        spec = Optimizer(**(dataclasses.asdict(given) if isinstance(given, Optimizer) else given))
    except TypeError as error:
        raise InvalidInput(f"optimizer: {error}") from error
    if spec.name not in ("sgd", "adamw"):
        raise InvalidInput(f"there is no optimizer {spec.name!r}; there are sgd and adamw")
    if spec.warmup is not None:
        raise InvalidInput("warmup is a share of a run's steps, whose number only mode=train knows")
    return spec
