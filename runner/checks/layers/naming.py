"""The tensors of the nodes, as people read them."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from runner.checks.blame import OUTSIDE
from runner.checks.judging import Kind, Subject
from runner.checks.layers.hooks import CHOICE, CODES, TapId
from runner.checks.layers.taps import Key, Node, Nodes
from runner.step import Step


class Source(NamedTuple):
    subject: Subject
    key: Key  # under which each side has the tensor
    node: Key  # which differs from `key` for one module's share of a gradient

    @property
    def is_gradient(self) -> bool:
        return self.subject.phase == "backward"


def subjects(step: Step, nodes: Nodes, keys: Iterable[Key], of_gradients: Kind) -> Iterator[Source]:
    """Each tensor to compare, under the module that computes it."""
    buffers = step.buffers()
    for key in keys:
        node = nodes[key]
        if isinstance(key, TapId) or key in buffers:
            name = f"the change of buffer {key}" if key in buffers else _described(step, key)
            writer = OUTSIDE if _is_loss(step, node) else _name(step, node.writer)
            yield Source(Subject("layer", name, writer, "forward"), key, key)
        if not node.has_gradient:
            continue
        # A weight that several modules read, such as a tied one, stays its owner's.
        reader = node.writer if isinstance(key, str) and len({path for path, _ in node.readers}) > 1 else node.reader
        for each, path in [(key, reader), *((branch, branch.path) for branch in node.branches)]:
            is_loss = path == step.root and node.children and all(_is_loss(step, nodes[x]) for x in node.children)
            module = OUTSIDE if is_loss and isinstance(key, TapId) else _name(step, path)
            subject = Subject(of_gradients, f"the gradient of {_described(step, each)}", module, "backward")
            yield Source(subject, each, key)


def _is_loss(step: Step, node: Node) -> bool:
    """Whether it is the one number that the model's own code computes from what its modules return."""
    follows_a_module = any(isinstance(parent, TapId) for parent in node.parents)
    return node.has_gradient and not node.shape and node.writer == step.root and follows_a_module


def _described(step: Step, key: Key) -> str:
    if isinstance(key, str):
        return key
    side = f"{key.side} {key.position + 1}" if key.position else f"the {key.side}"
    call = f" in call {key.call + 1}" if key.call else ""
    name = _name(step, key.path)
    if key.side == CHOICE:
        side = f"the scores chosen by top-k {key.position + 1}" if key.position else "the scores chosen by the top-k"
    if key.side == CODES:
        side = f"quantized tensor {key.position + 1}" if key.position else "the quantized tensor"
    return f"{side} of {'the step' if name == OUTSIDE else name or 'the model'}{call}"


def _name(step: Step, path: str) -> str:
    """As `named_modules` of the user's model gives it."""
    if not step.root:
        return path
    return path[len(step.root) + 1 :] if f"{path}.".startswith(f"{step.root}.") else OUTSIDE
