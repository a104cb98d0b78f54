"""One rank's part of a step: its rows, and its model as the plan has left it. It is compiled as any other step."""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.errors import InvalidInput, listing
from runner.host import shards
from runner.step import GRADIENT_NORM, Step, Tensors

WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")  # what torch's wrappers add to the names of weights


class Gathering(nn.Module):
    """Returns whole tensors, whatever the plan leaves divided."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, **batch: Tensor) -> Tensors:
        return {key: shards.whole(x) for key, x in self.module(**batch).items()}


@dataclass(frozen=True)
class RankStep(Step):
    """Its weights have the names that they have in the model without a plan."""

    planned: Any = None  # what the plan has returned: the model, or a module around it
    parameters: Tensors = field(default_factory=dict)  # between two steps, FSDP's modules may hold gathered ones
    numbers: Sequence[int] = ()  # of its micro-batches, among those of all ranks

    def weights(self) -> Tensors:
        return {**self.parameters, **self.buffers()}

    def buffers(self) -> Tensors:
        return {plain_name(name): x for name, x in self.model.named_buffers()}

    def trainable(self) -> Tensors:
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[int]:
        """DDP reduces the gradients only after the last one."""
        waits = number < self.micro_batches - 1 and hasattr(self.planned, "no_sync")
        with self.planned.no_sync() if waits else nullcontext():
            yield self.numbers[number]

    def is_true_everywhere(self, flags: Sequence[Tensor]) -> bool:
        failures = torch.stack([~shards.local(flag) for flag in flags]).sum()
        dist.all_reduce(failures)
        return not failures

    def clip_gradients(self) -> Tensors:
        if not self.optimizer or (limit := self.optimizer.max_grad_norm) is None:
            return {}
        if hasattr(self.planned, "clip_grad_norm_"):
            return {GRADIENT_NORM: shards.whole(self.planned.clip_grad_norm_(limit))}
        return {GRADIENT_NORM: shards.clip(self.parameters.values(), limit)}


def planned(step: Step, plan: Callable[[nn.Module], nn.Module | None]) -> RankStep:
    """`step` is a copy in the rank's place, and its model is given to `plan`."""
    model, module = step.model, step.module
    shapes = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
    required = step.weights().keys()
    returned = plan(model)
    if not (returned is None or isinstance(returned, nn.Module)):
        raise InvalidInput(f"the plan must return a module or None, but returns a {type(returned).__name__}")
    outer = model if returned is None else returned
    if step.root:
        parent, _, name = step.root.rpartition(".")
        setattr(module.get_submodule(parent), name, outer)
    inner = next((path for path, each in outer.named_modules() if each is model), "")
    fields = {each.name: getattr(step, each.name) for each in dataclasses.fields(step)}
    fields["module"] = Gathering(module if step.root else outer)
    fields["root"] = ".".join(filter(None, ["module", step.root, inner]))
    parameters = {plain_name(name): p for name, p in outer.get_submodule(inner).named_parameters()}
    own = RankStep(**fields, planned=outer, parameters=dict(parameters))
    if changed := (required - own.weights().keys()) | (parameters.keys() - shapes.keys()):
        raise InvalidInput(f"the plan must leave the weights their names, but adds or removes {listing(changed)}")
    if resized := [name for name, p in parameters.items() if p.shape != shapes[name]]:
        raise InvalidInput(
            f"the plan changes the shape of {listing(resized)}. Make each shard a DTensor, as FSDP2 and "
            "parallelize_module do, or with DTensor.from_local. That says how the shards fit together"
        )
    return own


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)
