"""Faults of FSDP2 and DTensor, on two ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional

from benchmarks.replay.parts import Apply, Fit
from benchmarks.replay.programs import Case, Sharded

OPEN_CONTEXTS = ExitStack()  # for as long as the rank lives


class TiedModel(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(words, 8), nn.Linear(8, 8), nn.Linear(8, words, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.mix(self.embedding(tokens)).tanh())
        return {"loss": functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())}


def _shard_apart(model: TiedModel, mesh: DeviceMesh) -> None:
    for module in (model.embedding, model.head, model):
        fully_shard(module, mesh=mesh)


def _shard_whole(model: TiedModel, mesh: DeviceMesh) -> None:
    fully_shard(model, mesh=mesh)


def tied_and_uneven(plan: Callable[..., None] = _shard_apart) -> Sharded:
    return Sharded(TiedModel(11), (torch.randint(11, (4, 6)),), plan, divides_rows=True)


def _gather(module: nn.Module, arguments: Any, output: DTensor) -> Tensor:
    return output.full_tensor()


def _reduce_last(model: Fit, mesh: DeviceMesh) -> None:
    """The usual pair of divided layers. The layer after them gets each rank's part of the sum."""
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Partial(), use_local_output=False)}
    parallelize_module(model.body, mesh, styles)
    model.body[3].register_forward_hook(_gather)


def _after_partial_sums(function: Callable[[Tensor], Tensor]) -> Sharded:
    model = Fit(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4, bias=False), Apply(function))
    return Sharded(model, (torch.randn(4, 8),), _reduce_last)


def _shifted(x: Tensor) -> Tensor:
    return x + 0.5


def number_added_to_parts() -> Sharded:
    return _after_partial_sums(_shifted)


def _through_local(x: Tensor) -> Tensor:
    """As around a kernel that knows nothing of DTensor."""
    if isinstance(x, DTensor):
        return DTensor.from_local(x.to_local() * 2, x.device_mesh, x.placements)
    return x * 2


def parts_made_local() -> Sharded:
    return _after_partial_sums(_through_local)


class WeightedLoss(nn.Module):
    weight: Tensor

    def __init__(self, mean: bool) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor([0.2, 1.0, 1.0, 3.0]))
        self.mean = mean

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(logits, DTensor):
            weight = distribute_tensor(weight, logits.device_mesh, [Replicate()])
        if self.mean:
            return functional.cross_entropy(logits, labels, weight)
        return functional.cross_entropy(logits, labels, weight, reduction="sum") / labels.numel()


class Tagger(nn.Module):
    """It gives each token of each row a class."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.head, self.loss = nn.Linear(8, 4), loss

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        rows = [self.loss(self.head(row), tags) for row, tags in zip(x, labels, strict=True)]
        return {"loss": torch.stack(rows).mean()}


def _replicate_labels(module: nn.Module, arguments: tuple[DTensor, Tensor]) -> tuple[DTensor, DTensor]:
    logits, labels = arguments
    return logits, DTensor.from_local(labels, logits.device_mesh, [Replicate()])


def _divide_logits(model: Tagger, mesh: DeviceMesh, axis: int) -> None:
    parallelize_module(model.head, mesh, ColwiseParallel(output_layouts=Shard(axis), use_local_output=False))
    model.loss.register_forward_pre_hook(_replicate_labels)
    model.loss.register_forward_hook(_gather)


def _tagged(loss: nn.Module, plan: Callable[..., None]) -> Sharded:
    return Sharded(Tagger(loss), (torch.randn(2, 8, 8), torch.randint(4, (2, 8))), plan)


def weighted_mean_of_shards(mean: bool = True) -> Sharded:
    return _tagged(WeightedLoss(mean), partial(_divide_logits, axis=0))


class SmoothingLoss(nn.Module):
    """Cross-entropy against equal probabilities."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.log_softmax(-1).mean()


def _with_parallel_loss(model: Tagger, mesh: DeviceMesh) -> None:
    _divide_logits(model, mesh, axis=1)
    OPEN_CONTEXTS.enter_context(loss_parallel())


def log_softmax_in_parallel_loss(plan: Callable[..., None] = _with_parallel_loss) -> Sharded:
    return _tagged(SmoothingLoss(), plan)


OLD = "torch-2.10.0"
CASES = [
    Case(
        "pytorch/pytorch/issues/176076",
        "FSDP2 does not update the last shard of a tied weight that divides unevenly",
        tied_and_uneven,
        library=OLD,
        twin=partial(tied_and_uneven, _shard_whole),
    ),
    Case(
        "pytorch/pytorch/issues/163193",
        "DTensor adds a number to each rank's part of a sum",
        number_added_to_parts,
        library=OLD,
    ),
    Case(
        "pytorch/pytorch/issues/172932",
        "DTensor's `to_local` and `from_local` change the gradient of a partial sum",
        parts_made_local,
        library=OLD,
    ),
    Case(
        "pytorch/pytorch/issues/185167",
        "DTensor's loss with class weights is the mean of the ranks' means",
        weighted_mean_of_shards,
        library=OLD,
        twin=partial(weighted_mean_of_shards, mean=False),
    ),
    Case(
        "pytorch/pytorch/issues/190746",
        "Within `loss_parallel`, `log_softmax` passes its gradient on unchanged",
        log_softmax_in_parallel_loss,
        twin=partial(log_softmax_in_parallel_loss, partial(_divide_logits, axis=1)),
    ),
]
