"""`layers`: each layer by itself, on the inputs and incoming gradients that the device really had.

A tap is a tensor that enters or leaves a module. `taps` finds the taps, `program` makes a step that returns their
values and gradients, and `replay` repeats the step on the reference, replacing each tapped tensor by the device's.
"""

from __future__ import annotations

import dataclasses
from contextlib import nullcontext
from typing import Iterator

from runner.checks.blame import OUTSIDE, name_wrong_layers
from runner.checks.given import Given
from runner.checks.gradients import read_steps, with_plain_sgd
from runner.checks.judging import Comparison, Finding, Judge, Observed, Resolution, Slack, Subject, conclude
from runner.checks.layers.hooks import CHOICE, TapId
from runner.checks.layers.program import Tapped, TappedProgram
from runner.checks.layers.replay import Replay
from runner.checks.layers.taps import Key, Node, Part, elements, find_taps, split
from runner.checks.zero_init import zero_init_replacements
from runner.devices.deterministic import without_randomness
from runner.formats import HALF_TYPES
from runner.host.limits import total_bytes
from runner.reference import Reference
from runner.reference.rounding import Float64, roundings
from runner.step import Step

# A layer's own sums are long, so their rounding is imitated more coarsely than float32's. The floor is wider still.
FINEST_BITS = 15
BYTES_PER_ELEMENT = 64  # each tapped element needs about eight copies of four bytes, and may use half of the memory
SMALLER_PARTS = (1, 4, 16)  # what the parts' size is divided by, each time that the device runs out of memory


def check(given: Given) -> Finding:
    step = _prepared(given.step, given)
    reference = Reference(_prepared(given.reference.step, given), given.reference.place)
    nodes = find_taps(reference)
    tapped = elements(node for key, node in nodes.items() if isinstance(key, TapId))
    budget = min(total_bytes() // BYTES_PER_ELEMENT, tapped)
    for divisor in SMALLER_PARTS:
        parts = split(nodes, budget // divisor)
        try:
            found = [each for part in parts for each in _check_part(given, step, reference, nodes, part)]
            break
        except Exception as error:
            if divisor == SMALLER_PARTS[-1] or not (isinstance(error, MemoryError) or "memory" in str(error).lower()):
                raise
    finding = name_wrong_layers(step, conclude(found, given.rules))
    return finding.noting([f"checked in {len(parts)} parts, to fit in memory"]) if len(parts) > 1 else finding


def _prepared(step: Step, given: Given) -> Step:
    """One micro-batch of the given sample, without randomness, and with every weight taking part."""
    step = with_plain_sgd(step.one_pass(given.step.split(given.step.sample)[0]), given.rules.format)
    weights = zero_init_replacements(step) if step.training else {}
    return without_randomness(step, weights) if given.reference.is_random else step.shared(weights)


def _check_part(given: Given, step: Step, reference: Reference, nodes: dict[Key, Node], part: Part) -> list[Comparison]:
    device, rules = _run_on_device(step.shared(), part, given), given.rules
    subjects = list(_subjects(step, nodes, part))

    def observe(side: Tapped) -> Observed:
        tensors = {subject: (side.gradients if back else side.values).get(key) for subject, key, back in subjects}
        return {subject: x.detach for subject, x in tensors.items() if x is not None}

    replay = Replay(reference, device)
    # For a 16-bit device, float32 is precise enough as the reference.
    in_float32 = rules.format.is_narrow and not any(node.dtype in HALF_TYPES for node in nodes.values())
    expected = observe(replay.run(nullcontext() if in_float32 else Float64()))
    device = Tapped({**device.values, **replay.chosen_scores}, device.gradients)
    imitated = dataclasses.replace(rules.format, bits=min(rules.format.bits, FINEST_BITS))
    weights = step.weights()
    read_from = {subject: weights[key] for subject, key, backward in subjects if backward and isinstance(key, str)}

    def slack(subject: Subject) -> Slack:
        return Slack(Resolution.of(read_from[subject], step.schedule.peak)) if subject in read_from else Slack()

    # Rerun 0 is skipped: the device's tensors are already rounded to its grid, so it would measure no noise.
    reruns = (observe(replay.run(rounding)) for rounding in roundings(imitated, first=1))
    comparisons = Judge(observe(device), expected, rules, slack=slack).settle(reruns, always_rerun=True)
    # Only the layer that first makes a NaN is at fault. The others are given one.
    return [each for each in comparisons if each.passed or not expected[each.subject]().isnan().any()]


def _run_on_device(step: Step, part: Part, given: Given) -> Tapped:
    program = TappedProgram(step, part, loss_only=given.loss_only and step.training)
    recipe = repr([(tap, node.branches) for tap, node in part.taps.items()])
    with given.compile(step, "layers", recipe) as executable:
        return program.decode(next(read_steps(executable, step)))


def _subjects(step: Step, nodes: dict[Key, Node], part: Part) -> Iterator[tuple[Subject, Key, bool]]:
    """Each tensor to compare, under the module that computes it. The last item says whether it is a gradient."""
    buffers = step.buffers()
    for key in part.judged:
        node = nodes[key]
        if isinstance(key, TapId) or key in buffers:
            yield Subject("layer", _described(step, key), _name(step, node.writer), "forward"), key, False
        if not node.has_gradient:
            continue
        # A weight that several modules read, such as a tied one, stays its owner's.
        reader = node.writer if isinstance(key, str) and len({path for path, _ in node.readers}) > 1 else node.reader
        for each, path in [(key, reader), *((branch, branch.path) for branch in node.branches)]:
            subject = Subject("layer", f"the gradient of {_described(step, each)}", _name(step, path), "backward")
            yield subject, each, True


def _described(step: Step, key: Key) -> str:
    if isinstance(key, str):
        return key
    side = f"{key.side} {key.position + 1}" if key.position else f"the {key.side}"
    call = f" in call {key.call + 1}" if key.call else ""
    name = _name(step, key.path)
    if key.side == CHOICE:
        side = f"the scores chosen by top-k {key.position + 1}" if key.position else "the scores chosen by the top-k"
    return f"{side} of {'the step' if name == OUTSIDE else name or 'the model'}{call}"


def _name(step: Step, path: str) -> str:
    """As `named_modules` of the user's model gives it."""
    if not step.root:
        return path
    return path[len(step.root) + 1 :] if f"{path}.".startswith(f"{step.root}.") else OUTSIDE
