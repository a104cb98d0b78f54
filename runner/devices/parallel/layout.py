"""Which ranks compute the same rows. A plan does not say, so it is read from the model that the plan has made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from runner.devices.pytorch.executable import backward_nodes
from runner.host.layouts import copy_together
from runner.host.shards import is_distributed
from runner.step import Step, Tensors


@dataclass(frozen=True)
class Layout:
    shares: Sequence[int]  # for each rank: which share of the rows it computes
    joins_rows: bool  # the forward pass combines the shares, so that one micro-batch spans them all

    @property
    def count(self) -> int:
        """Of the shares."""
        return max(self.shares) + 1

    @property
    def firsts(self) -> list[int]:
        """One rank for each share."""
        return [list(self.shares).index(share) for share in range(self.count)]

    def description(self) -> str:
        ranks = len(self.shares)
        if self.count == 1:
            return f"all {ranks} ranks compute the same rows"
        joined = ", which the forward pass joins" if self.joins_rows else ""
        return f"{ranks} ranks compute {self.count} shares of the rows{joined}"

    def parts(self, step: Step, batch: Tensors, share: int) -> dict[int, Tensors]:
        """The micro-batches of one share, by their numbers among those of all shares."""
        parts = step.split(batch)
        if not self.joins_rows:
            count = len(parts) // self.count
            return {number: parts[number] for number in range(share * count, (share + 1) * count)}
        return {
            turn * self.count + share: {key: x.chunk(self.count)[share] if x.ndim else x for key, x in part.items()}
            for turn, part in enumerate(parts)
        }


class Survey(NamedTuple):
    """What a forward pass of the model shows, before any plan."""

    communicates: bool  # as a loss does that counts the tokens of all ranks
    is_reentrant: bool  # it has such a checkpoint


def survey(step: Step, place: torch.device) -> Survey:
    own = step.shared()
    with _Collectives() as collectives:
        loss = own.module.to(place)(**copy_together(own.split(own.sample)[0], place))["loss"]
    return Survey(collectives.found, any("Checkpoint" in node.name() for node in backward_nodes(loss)))


def has_joint_norm(module: nn.Module) -> bool:
    return any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())


def first_with_same_rows(model: nn.Module) -> int:
    """The ranks of a tensor-parallel mesh compute the same rows. FSDP's mesh does not count, so it gathers first."""
    if (mesh := getattr(model, "data_mesh", None)) is not None:
        return int(mesh.get_local_rank())
    gathered = [each for each in model.modules() if hasattr(each, "unshard")]
    ranks = {dist.get_rank()}
    for module in gathered:
        module.unshard()  # type: ignore[operator]
    for parameter in filter(is_distributed, model.parameters()):
        ranks.update(parameter.device_mesh.mesh.flatten().tolist())  # type: ignore[attr-defined]
    for module in gathered:
        module.reshard()  # type: ignore[operator]
    return min(ranks)


class _Collectives(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= "c10d" in func.namespace
        return func(*args, **(kwargs or {}))
