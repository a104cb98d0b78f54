"""What a caller of the Python API may pass as a module, a sample and an optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.devices.base import Device
from runner.devices.casting import widened, widened_batch
from runner.devices.pytorch.places import HOST
from runner.errors import InvalidInput
from runner.host.copying import undo_compile
from runner.host.layouts import copy_together
from runner.protocol.optimizer import Optimizer, Schedule
from runner.quantization.unpacking import unpack
from runner.reference import Reference
from runner.step import Step, Tensors, tensors_only
from runner.tasks.outputs import named_outputs
from runner.workload.fitting import require_pass_fits

Sample = Mapping[str, Tensor] | Sequence[Tensor] | Tensor
AnyOptimizer = Optimizer | Mapping[str, Any] | Callable[..., Any] | str
POSITIONAL = "input_"  # followed by its position, it names an argument that has no keyword


class Plain(nn.Module):
    """Gives any module with tensors in and out the form of a Step's module."""

    adds_loss = False  # it trains the network's outputs towards fixed targets

    def __init__(self, network: nn.Module, by_position: bool) -> None:
        super().__init__()
        self.network, self.by_position = network, by_position

    def forward(self, **batch: Tensor) -> Tensors:
        if self.by_position:
            outputs = named_outputs(self.network(*(batch[f"{POSITIONAL}{number}"] for number in range(len(batch)))))
        else:
            outputs = named_outputs(self.network(**batch))
        if self.adds_loss and self.training:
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
    # Only the outermost autocast forgets the weights that it has cast. Within this one, they would go stale.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False, cache_enabled=False):
        yield


def as_batch(sample: Sample) -> Tensors:
    tensors = [sample] if isinstance(sample, Tensor) else sample
    if isinstance(tensors, list | tuple):
        tensors = {f"{POSITIONAL}{number}": x for number, x in enumerate(tensors)}
    if not isinstance(tensors, Mapping):
        raise InvalidInput("expected a tensor, a tuple of tensors, or a mapping from names to tensors")
    batch = tensors_only(tensors, "the argument")
    return batch if all(x.is_cpu for x in batch.values()) else copy_together(batch, HOST)


def as_network(module: object, device: Device, *, training: bool) -> nn.Module:
    """A copy that lies on the host, in types that the device has."""
    if not isinstance(module, nn.Module):
        raise InvalidInput(f"expected an nn.Module, not a {type(module).__name__}")
    return widened(unpack(Step(module, {}).copy().module, training=training).cpu(), device.lacks_dtypes)


def as_step(module: object, sample: Sample, optimizer: Optimizer | None, device: Device, **fields: Any) -> Step:
    """On copies that lie on the host. `fields` are further ones of a Step."""
    plain = Plain(
        as_network(module, device, training=optimizer is not None), by_position=not isinstance(sample, Mapping)
    )
    batch = widened_batch(copy_together(as_batch(sample), HOST), device.lacks_dtypes)
    schedule = Schedule(optimizer.lr if optimizer else 0.0)
    step = Step(plain, batch, optimizer, schedule, root="network", **fields)
    undo_compile(step.module.train(step.training))
    require_pass_fits(step)
    return step


def returned_by(reference: Reference) -> Any:
    """What the caller's own module returns, in its own form."""
    step, returned = reference.copy(), []
    step.model.register_forward_hook(lambda module, arguments, result: returned.append(result))
    with torch.random.fork_rng(devices=[]):
        reference.validate(dataclasses.replace(step, optimizer=None))  # it may have no loss
    return returned[-1]


def as_optimizer(given: AnyOptimizer | None, **keys: Any) -> Optimizer | None:
    """`keys` are further ones under `optimizer.`. None leaves a key as it is."""
    keys = {key: value for key, value in keys.items() if value is not None}
    if given is None and "factory" not in keys:
        if keys:
            raise InvalidInput(f"{min(keys)} is for an optimizer; give that as optimizer")
        return None
    fields = _fields_of(given) | keys
    try:
        spec = Optimizer(**({"lr": 1.0} | fields if fields.get("name") == "custom" else fields))
    except TypeError as error:
        raise InvalidInput(f"optimizer: {error}") from error
    if spec.name not in ("sgd", "adamw", "custom"):
        raise InvalidInput(f"there is no optimizer {spec.name!r}; there are sgd, adamw and custom")
    if spec.schedule not in (None, "linear", "cosine"):
        raise InvalidInput(f"there is no schedule {spec.schedule!r}; there are linear and cosine")
    if not (spec.warmup is None or 0 <= spec.warmup <= 1):
        raise InvalidInput("warmup is a share of the steps, from 0 to 1")
    if not (spec.max_grad_norm is None or spec.max_grad_norm > 0):
        raise InvalidInput("max_grad_norm must be above 0")
    spec.require_consistent()
    return spec


def _fields_of(given: object) -> dict[str, Any]:
    if isinstance(given, Optimizer):
        return dict(vars(given))
    if isinstance(given, Mapping):
        return dict(given)
    if given is None or isinstance(given, str):
        return {"name": "custom", "factory": given} if given and "." in given else {"name": given or "custom"}
    if callable(given):
        return {"name": "custom", "factory": given}
    raise InvalidInput(
        "each side needs an optimizer of its own, so give it as data, such as runner.Optimizer('sgd', lr=0.1), "
        "or as a function that takes the model and returns a torch optimizer"
    )
