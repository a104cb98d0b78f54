"""A cut keeps only some taps, so that a compiler can fuse what lies between them as it does in the real program."""

from __future__ import annotations

import dataclasses
from typing import Collection

from torch import nn

from runner.checks.layers.hooks import CODES, TapId
from runner.checks.layers.taps import Key, Node, Nodes, module_around
from runner.step import Step


def around_blocks(step: Step, nodes: Nodes) -> Nodes:
    """Outside of blocks, and so in a flat model, each product with a matrix of weights starts a segment."""
    blocks = _blocks(step)
    kept = _crossing(nodes, {*blocks, "", step.root})
    for key in _products(nodes):
        if not any(f"{nodes[key].writer}.".startswith(f"{block}.") for block in blocks):
            kept |= nodes[key].parents
    return _cut(nodes, kept)


def before_products(step: Step, nodes: Nodes) -> Nodes:
    """As `around_blocks`, with segments inside the blocks too."""
    inputs = set().union(*(nodes[key].parents for key in _products(nodes)))
    return _cut(nodes, inputs | _crossing(nodes, {*_blocks(step), "", step.root}))


def across_blocks(step: Step, nodes: Nodes) -> Nodes:
    """Only after the products within blocks. So what `around_blocks` parts can be fused here."""
    return _cut(nodes, (_products(nodes) - _crossing(nodes, _blocks(step))) | _crossing(nodes, {""}))


def at_codes(nodes: Nodes) -> Nodes:
    """An integer kernel spans all from codes to codes, so a tap in between would have a float kernel run in its place.

    Where that is one product, the codes belong to its layer.
    """
    cut = _cut(nodes, _crossing(nodes, {""}))
    for node in cut.values():
        matrices = [nodes[each] for each in node.parents if isinstance(each, str) and _is_matrix(nodes[each])]
        node.writer = matrices[0].writer if len(matrices) == 1 else node.writer
    return cut


def only(nodes: Nodes, taps: Collection[Key]) -> Nodes:
    return _cut(nodes, taps)


def has_codes(nodes: Nodes) -> bool:
    return any(isinstance(key, TapId) and key.side == CODES for key in nodes)


def keys_behind(cut: Nodes, key: Key, *, backward: bool) -> set[Key]:
    """The nodes whose modules compute this node's value or gradient in a cut."""
    ends = cut[key].children if backward or isinstance(key, str) else [key]
    return {key}.union(*({end, *cut[end].inside, *cut[end].parents} for end in ends))


def _blocks(step: Step) -> set[str]:
    """The paths of the members of containers that are made of further modules."""
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    members = {member for each in step.model.modules() if isinstance(each, containers) for member in each.children()}
    return {path for path, each in step.module.named_modules() if each in members and list(each.children())}


def _crossing(nodes: Nodes, paths: Collection[str]) -> set[Key]:
    """The tensors that enter or leave one of these modules."""
    taps = {key: [key, *node.crossings] for key, node in nodes.items() if isinstance(key, TapId)}
    return {key for key, ids in taps.items() if any(each.path in paths for each in ids)}


def _products(nodes: Nodes) -> set[Key]:
    """The outputs of linear layers, convolutions and embeddings."""
    matrices = [node for key, node in nodes.items() if isinstance(key, str) and _is_matrix(node)]
    return {child for node in matrices for child in node.children}


def _is_matrix(node: Node) -> bool:
    return sum(length > 1 for length in node.shape) > 1


def _cut(nodes: Nodes, kept: Collection[Key]) -> Nodes:
    """The weights and the choices stay too. Each node belongs to the smallest module around all the code behind it."""
    stays = {key for key in nodes if isinstance(key, str) or key in kept or key.is_choice}
    merged = {
        key: dataclasses.replace(node, parents=set(), children=set(), inside=set()) for key, node in nodes.items()
    }
    for key in sorted(nodes, key=lambda each: isinstance(each, str)):  # a buffer may be computed from taps
        node = merged[key]
        for parent in nodes[key].parents:
            node.parents |= {parent} if parent in stays else merged[parent].parents
            node.inside |= set() if parent in stays else {parent, *merged[parent].inside}
        node.writer = module_around(nodes[each].writer for each in (key, *node.inside))
    cut = {key: node for key, node in merged.items() if key in stays}
    for key, node in cut.items():
        for parent in node.parents if isinstance(key, TapId) else ():
            cut[parent].children.add(key)
    for key, node in cut.items():
        around = module_around([node.reader, *(cut[child].writer for child in node.children)])
        node.readers, node.crossings = {(around, 0)}, []
        if isinstance(key, str):
            node.writer = around
    return cut
