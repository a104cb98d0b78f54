"""Down the tree of modules, at each level into the first child that is wrong alone."""

from __future__ import annotations

from typing import Callable

from runner.errors import Phase, listing
from runner.locate import parts
from runner.locate.examiner import Examiner, Finding
from runner.locate.parts import Part
from runner.protocol.result import Located, Suspect

Progress = Callable[[str], None]


def search(whole: Part, examiner: Examiner, progress: Progress) -> tuple[Located, Part | None]:
    """Also returns the smallest step that fails, unless that is the whole model's."""
    # A fault of the optimizer itself would make every module look wrong.
    if whole.step.training:
        progress("Locating: the optimizer alone")
        if (finding := examiner.examine(bare := parts.any_parameter(whole.step))).wrong:
            message = f"the update is wrong by itself, on parameters of no module: {finding.text}"
            return Located("", "optimizer", "update", finding.error, True, message), bare

    part, found, tried = whole, None, []
    while True:
        children, unjudged = parts.children(part), []
        for number, child in enumerate(children, start=1):
            progress(
                f"Locating: {child.name} ({child.type}), {number} of {len(children)} in {part.name or 'the model'}"
            )
            finding = examiner.examine(child)
            tried.append(Suspect(child.name, child.type, finding.wrong, finding.error, finding.limit))
            if finding.wrong:
                part, found = child, finding
                break
            unjudged += [child.name] * (finding.wrong is None)
        else:
            break

    progress(f"Locating: the phase in {part.name or 'the model'}")
    found = found or examiner.examine(whole)
    phase, smallest = _phase(part, found, examiner) if found.wrong else (None, part)
    alone = bool(found.wrong) and not children and part is not whole
    message = _message(part, found, phase, alone=alone)
    if unjudged:
        message += f". These could not be judged alone: {listing(unjudged)}"
    located = Located(part.name, part.type, phase, found.error if found.wrong else None, alone, message, tried)
    return located, None if part is whole else smallest


def _phase(part: Part, found: Finding, examiner: Examiner) -> tuple[Phase | None, Part]:
    """By trying the forward pass and the update each alone. The backward pass cannot be, and is what remains."""
    if found.in_forward or not part.step.training:
        return "forward", part
    if found.in_forward is None:
        finding = examiner.examine(forward := parts.forward_alone(part))
        if finding.wrong is not False:
            return ("forward", forward) if finding.wrong else (None, part)
    if update := parts.update_alone(part):
        finding = examiner.examine(update)
        if finding.wrong is not False:
            return ("update", update) if finding.wrong else (None, part)
    return "backward", part


def _message(part: Part, found: Finding, phase: Phase | None, *, alone: bool) -> str:
    if not found.wrong:
        return (
            "no module is wrong alone, and on one micro-batch two steps of the whole model show no fault either. "
            "It may be slow drift, a race, or in how micro-batches or iterations are put together"
        )
    place = f"{part.name} ({part.type})" if part.name else "the whole model"
    when = {
        "forward": " in the forward pass",
        "backward": " in the backward pass",
        "update": " in the update",
        None: "",
    }
    if alone:
        return f"{place} is wrong by itself{when[phase]}: {found.text}"
    return (
        f"no module is wrong alone. The smallest around the fault is {place}{when[phase]}, so it lies in that one's "
        f"own code or in how its parts are combined: {found.text}"
    )
