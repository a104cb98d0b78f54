"""Descends the tree of modules, at each level into the first child that fails by itself as the job did."""

from __future__ import annotations

from typing import Callable, Sequence

from runner.errors import Phase, listing
from runner.locate import parts
from runner.locate.examiner import Examiner, Finding
from runner.locate.parts import Part
from runner.protocol.result import Located, Suspect

Progress = Callable[[str], None]
MOST_FOR_OTHERS = 48  # compiles, in looking for further wrong modules


class ModuleSearch:
    def __init__(self, whole: Part, examiner: Examiner, progress: Progress) -> None:
        self._whole, self._examiner, self._progress = whole, examiner, progress
        self._tried: list[Suspect] = []
        self._untried: list[Part] = []  # the later siblings of the wrong modules, in the model's order

    def run(self, named: Sequence[str] = ()) -> tuple[Located, Part | None]:
        """Also returns the smallest step that fails. `named` are wrong modules that are known already."""
        whole, examine = self._whole, self._examiner.examine
        # A fault of the optimizer itself would make every module look wrong.
        if whole.step.training:
            self._progress("Locating: the optimizer alone")
            if (finding := examine((bare := parts.dummy_parameters(whole.step)).step)).wrong:
                given = "gradients" if bare.step.root else "parameters"
                message = f"the update is wrong by itself, on dummy {given}: {finding.text}"
                return Located("", "optimizer", "update", finding.error, True, message), bare

        whole = parts.with_stock_optimizer(whole)
        part, found, is_leaf, unjudged = self._descend(whole, None)
        self._progress(f"Locating: the phase in {part.name or 'the model'}")
        found = found or examine(whole.step)
        phase, smallest = self._phase(part, found) if found.wrong else (None, None)
        alone = bool(found.wrong) and is_leaf and part is not whole
        message = part.in_the_model(_message(part, found, phase, alone=alone))
        if unjudged:
            message += f". These could not be judged alone: {listing(unjudged)}"
        others = [name for name in dict.fromkeys(named or self._search_on()) if name != part.name]
        if self._untried and not named:
            message += f". The search for others stopped after {MOST_FOR_OTHERS} compiles"
        error = found.error if found.wrong else None
        return Located(part.name, part.type, phase, error, alone, message, self._tried, others=others), smallest

    def _descend(self, part: Part, found: Finding | None) -> tuple[Part, Finding | None, bool, list[str]]:
        """The smallest wrong part in `part`, its finding, whether it is a leaf, and its children without a verdict."""
        children, unjudged = parts.children(part), []
        for number, child in enumerate(children, start=1):
            finding = self._examine(child, f"{number} of {len(children)} in {part.name or 'the model'}")
            if finding.wrong:
                self._untried[:0] = children[number:]
                return self._descend(child, finding)
            if finding.wrong is None:
                unjudged.append(child.name)
        return part, found, not children, unjudged

    def _search_on(self) -> list[str]:
        found, last = [], self._examiner.compiles + MOST_FOR_OTHERS
        while self._untried and self._examiner.compiles < last:
            if (finding := self._examine(part := self._untried.pop(0), "in case it is wrong too")).wrong:
                found.append(self._descend(part, finding)[0].name)
        return found

    def _examine(self, part: Part, remark: str) -> Finding:
        self._progress(f"Locating: {part.name} ({part.type}), {remark}")
        finding = self._examiner.examine(part.step)
        self._tried.append(Suspect(part.name, part.type, finding.wrong, finding.error, finding.limit))
        return finding

    def _phase(self, part: Part, found: Finding) -> tuple[Phase | None, Part]:
        """Tries the forward pass and the update separately. If both are right, the backward pass is wrong."""
        if found.in_forward or not part.step.training:
            return "forward", part
        if found.in_forward is None:
            finding = self._examiner.examine((forward := parts.forward_only(part)).step)
            if finding.wrong is not False:
                return ("forward", forward) if finding.wrong else (None, part)
        if update := parts.update_only(part):
            finding = self._examiner.examine(update.step)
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
    when = {None: "", "update": " in the update"}.get(phase, f" in the {phase} pass")
    if alone:
        return f"{place} is wrong by itself{when}: {found.text}"
    return (
        f"no module is wrong alone. The smallest around the fault is {place}{when}, so it lies in that one's "
        f"own code or in how its parts are combined: {found.text}"
    )
