"""`layers`: each layer by itself, on the inputs and incoming gradients that the device really had.

A tap is a tensor that enters or leaves a module. `taps` finds the taps, `program` makes a step that returns their
values and gradients, and `replay` repeats the step on the host, replacing each tapped tensor by the device's.
"""

from __future__ import annotations

import dataclasses
from contextlib import nullcontext
from typing import Iterator

from runner.checks.isolated import OUTSIDE, CheckInput, name_wrong_layers, read_steps, with_plain_sgd
from runner.checks.judging import Comparison, Finding, Observed, Resolution, Subject, compare, conclude
from runner.checks.layers.hooks import CHOICE, Place
from runner.checks.layers.program import Tapped, TappedProgram
from runner.checks.layers.replay import Replay
from runner.checks.layers.taps import Key, Node, Part, elements, find_taps, split
from runner.checks.rounding import Float64, roundings
from runner.checks.zero_init import zero_init_replacements
from runner.devices.deterministic import without_randomness
from runner.formats import HALF_TYPES
from runner.host.limits import total_bytes
from runner.host.memory import release_free_memory
from runner.step import Step, assign

# A layer's own sums are long, so their rounding is imitated more coarsely than float32's. The floor is wider still.
FINEST_BITS = 15
BYTES_PER_ELEMENT = 64  # each tapped element needs about eight copies of four bytes, and may use half of the memory
SMALLER_PARTS = (1, 4, 16)  # what the parts' size is divided by, each time that the device runs out of memory


def check(given: CheckInput) -> Finding:
    if given.why_no_reference:
        return Finding.not_run(given.why_no_reference)
    step = with_plain_sgd(given.step.one_pass(), given.rules.format)
    step = without_randomness(step) if given.is_random else step.copy()
    if step.training:
        assign(step.weights(), zero_init_replacements(step))
    nodes = find_taps(step.copy())
    tapped = elements(node for key, node in nodes.items() if isinstance(key, Place))
    budget = min(total_bytes() // BYTES_PER_ELEMENT, tapped)
    for divisor in SMALLER_PARTS:
        parts = split(nodes, budget // divisor)
        try:
            found = [each for part in parts for each in _check_part(step, nodes, part, given)]
            break
        except Exception as error:
            if divisor == SMALLER_PARTS[-1] or not (isinstance(error, MemoryError) or "memory" in str(error).lower()):
                raise
    finding = name_wrong_layers(step, conclude(found, given.rules))
    return finding.noting([f"checked in {len(parts)} parts, to fit in memory"] * (len(parts) > 1))


def _check_part(step: Step, nodes: dict[Key, Node], part: Part, given: CheckInput) -> list[Comparison]:
    release_free_memory()
    device, rules = _run_on_device(step.copy(), part, given), given.rules
    release_free_memory()
    subjects = list(_subjects(step, nodes, part))

    def observe(side: Tapped) -> Observed:
        tensors = {subject: (side.gradients if back else side.values).get(key) for subject, key, back in subjects}
        return {subject: x.detach for subject, x in tensors.items() if x is not None}

    replay = Replay(step.copy(), device)
    # For a 16-bit device, float32 is precise enough as the reference.
    in_float32 = rules.format.is_narrow and not any(node.dtype in HALF_TYPES for node in nodes.values())
    expected = observe(replay.run(nullcontext() if in_float32 else Float64()))
    device = Tapped({**device.values, **replay.worth_of_choices}, device.gradients)
    imitated = dataclasses.replace(rules.format, bits=min(rules.format.bits, FINEST_BITS))
    resolutions: dict[Subject, Resolution] = {
        subject: Resolution.of(step.weights()[key], step.schedule.peak)
        for subject, key, backward in subjects
        if backward and isinstance(key, str)
    }
    comparisons = compare(
        observe(device),
        expected,
        # Rerun 0 is skipped: the device's tensors are already rounded to its grid, so it would measure no noise.
        (observe(replay.run(rounding)) for rounding in roundings(imitated, first=1)),
        rules,
        resolutions=resolutions,
        always_rerun=True,
    )
    # Only the layer that first makes a NaN is at fault. The others are given one.
    return [each for each in comparisons if each.passed or not expected[each.subject]().isnan().any()]


def _run_on_device(step: Step, part: Part, given: CheckInput) -> Tapped:
    program = TappedProgram(step, part, loss_only=given.loss_only and step.training)
    recipe = repr([(place, node.branches) for place, node in part.taps.items()])
    with given.compile(step, "layers", recipe) as executable:
        return program.decode(next(read_steps(executable, step)))


def _subjects(step: Step, nodes: dict[Key, Node], part: Part) -> Iterator[tuple[Subject, Key, bool]]:
    """Each tensor to compare, under the module that computes it. The last item says whether it is a gradient."""
    buffers = dict(step.model.named_buffers())
    for key in part.judged:
        node = nodes[key]
        if isinstance(key, Place) or key in buffers:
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
