"""Kinds of fault that only the shipped program has: in a fused pair, on other data or weights, in a late step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn

from runner.errors import Phase
from tests.plugins.fault_kinds import NORMS, PRODUCTS, Call, bias_dropped, last_channel_zero, replicated_border
from tests.plugins.fusing import ADDS, Fusion, Operator, Pair

SHIPPED_SCALES = {"fp32": 1.002, "bf16": 1.02, "mncore_half": 1.02}
LATE_STEP = 4  # counted from 1

Nodes = Mapping[int, Any]  # autograd's, by their sequence numbers


@dataclass(frozen=True)
class Survey:
    """What a correct step does, from which each kind takes its sites."""

    model: nn.Module
    keys: list[str]  # of a batch
    operators: list[Operator]  # those of a fusable sort
    pairs: list[Pair]


@dataclass(frozen=True)
class InPair:
    """It acts only where its pair is fused."""

    name: str
    fits: Callable[[Pair, nn.Module], bool]
    forward: Callable[[Call], Any] | None = None  # replaces the consumer
    backward: Callable[[Fusion, Nodes, str], None] | None = None  # adds a hook. The last argument is the format
    times: int = 1  # in each model

    def sites(self, survey: Survey) -> list[str]:
        return [str(pair) for pair in survey.pairs if self.fits(pair, survey.model)]


@dataclass(frozen=True)
class StaleWeight:
    """The operators read a copy that was made at compile time. The weight itself is updated and read back."""

    name: str
    phase: Phase
    operators: tuple[str, ...]  # in the forward pass. Their gradients are the operators of the backward pass
    is_refreshed_by_write_state: bool = False
    times: int = 1

    def sites(self, survey: Survey) -> list[str]:
        modules = dict.fromkeys(each.module for each in survey.operators if each.name in self.operators)
        weights = dict(survey.model.named_parameters())
        return [f"{module}.weight" for module in modules if f"{module}.weight" in weights]


@dataclass(frozen=True)
class StaleInput:
    """One tensor of the batch stays as in the sample that the step was compiled with."""

    name: str
    keys: tuple[str, ...]
    times: int = 1

    def sites(self, survey: Survey) -> list[str]:
        return [key for key in survey.keys if key in self.keys]


@dataclass(frozen=True)
class Late:
    """A product is wrong from some step on. `write_state` sets the step number, but not the count of calls."""

    name: str
    clock: Literal["step number", "calls"]
    forward: Callable[[Call], Any]
    times: int = 1

    def sites(self, survey: Survey) -> list[str]:
        return [str(each) for each in survey.operators if each.name in PRODUCTS]


ShippedKind = InPair | StaleWeight | StaleInput | Late


class ShippedFault(NamedTuple):
    kind: ShippedKind
    # A pair, "0.conv:convolution+0.norm:native_batch_norm"; an operator, "head:addmm"; a weight's name; a batch's key.
    site: str
    late_step: int = LATE_STEP  # the first wrong one, for a kind that is late


def block_of(path: str, model: nn.Module) -> str | None:
    """The innermost member of a Sequential or ModuleList that is or holds this module, and has children."""
    while path:
        parent = path.rpartition(".")[0]
        is_member = isinstance(model.get_submodule(parent), nn.Sequential | nn.ModuleList)
        if is_member and any(True for _ in model.get_submodule(path).children()):
            return path
        path = parent
    return None


def within_a_block(pair: Pair, model: nn.Module) -> bool:
    first, second = (block_of(each.module, model) for each in pair)
    return first is not None and first == second


def across_blocks(pair: Pair, model: nn.Module) -> bool:
    first, second = (block_of(each.module, model) for each in pair)
    if first is None or second is None:
        return False
    is_nested = f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")
    return not is_nested


def anywhere(pair: Pair, model: nn.Module) -> bool:
    return True


def ends_in_a_convolution(pair: Pair, model: nn.Module) -> bool:
    return pair.consumer.name == "convolution"


def ends_in_a_bias(pair: Pair, model: nn.Module) -> bool:
    has_bias = getattr(model.get_submodule(pair.consumer.module), "bias", None) is not None
    return has_bias and pair.consumer.name in ("addmm", *NORMS)


def has_a_residual_sum(pair: Pair, model: nn.Module) -> bool:
    return any(each.name in ADDS for each in pair)


def scale(call: Call) -> Any:
    return call.altered(lambda x: x.mul_(SHIPPED_SCALES[call.arithmetic]))


def scale_of_gradient(fusion: Fusion, nodes: Nodes, arithmetic: str) -> None:
    """Of that which the consumer hands to the producer."""
    if node := nodes.get(fusion.consumer_node):
        _multiply_gradient(node, fusion.position, SHIPPED_SCALES[arithmetic])


def shortcut_dropped(fusion: Fusion, nodes: Nodes, arithmetic: str) -> None:
    """The sum hands no gradient to the operand that was computed first."""
    number = fusion.consumer_node if fusion.pair.consumer.name in ADDS else fusion.producer_node
    if node := nodes.get(number):
        order = {position: each._sequence_nr() for position, (each, _) in enumerate(node.next_functions) if each}
        _multiply_gradient(node, min(order, key=order.__getitem__), 0.0)


def _multiply_gradient(node: Any, position: int, factor: float) -> None:
    def multiplied(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        changed = list(gradients)
        if changed[position] is not None:
            changed[position] = changed[position] * factor
        return tuple(changed)

    node.register_hook(multiplied)


SHIPPED_KINDS: tuple[ShippedKind, ...] = (
    InPair("fused in a block: scale of the value", within_a_block, forward=scale, times=2),
    InPair("fused in a block: scale of the gradient", within_a_block, backward=scale_of_gradient, times=2),
    InPair("fused across blocks: scale of the value", across_blocks, forward=scale),
    InPair("fused across blocks: scale of the gradient", across_blocks, backward=scale_of_gradient),
    InPair("fused: last channel is zero", anywhere, forward=last_channel_zero),
    InPair("fused: last row padded by replication", ends_in_a_convolution, forward=replicated_border),
    InPair("fused: bias dropped", ends_in_a_bias, forward=bias_dropped),
    InPair("fused: the shortcut's gradient dropped", has_a_residual_sum, backward=shortcut_dropped),
    StaleWeight("stale weight in the forward pass", "forward", (*PRODUCTS, *NORMS)),
    StaleWeight("stale weight in the backward pass", "backward", (*PRODUCTS, *NORMS)),
    StaleWeight("cached weight that the update leaves stale", "forward", PRODUCTS, is_refreshed_by_write_state=True),
    StaleInput("stale input", ("input", "input_ids")),
    StaleInput("stale labels", ("label", "masked_lm_ids", "next_sentence_labels")),
    StaleInput("stale attention mask", ("input_mask", "attention_mask", "mask")),
    Late("late by step number: scale of a value", "step number", scale),
    Late("late by count of calls: last channel is zero", "calls", last_channel_zero),
)
