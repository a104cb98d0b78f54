"""`shapes`: the step at further shapes.

A program that takes any shape is given them in turn, and then again in another order, with other values. A device with
static shapes compiles a program for each.
"""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

from runner.checks import arguments, parity
from runner.checks.given import Given
from runner.checks.judging import Comparison, Finding, Rules, conclude, is_in_doubt
from runner.checks.parity.training import compare_steps
from runner.checks.points import Point
from runner.checks.zero_init import zero_init_replacements
from runner.data import BatchSource
from runner.devices.base import Executable
from runner.errors import InvalidInput, JobError, listing
from runner.protocol.optimizer import Schedule
from runner.protocol.result import Check
from runner.reference import ReferenceState
from runner.step import Step, Tensors, signature

OWN = "the sample's own shape"
AGAIN = ", the second time"
RIGHT_AT_FIRST = "That shape was right the first time. Since then the program has had other shapes and other values"
T = TypeVar("T")


class Shape(NamedTuple):
    title: str  # such as "batch 3"
    given: Given  # both sides have it as their sample


class Visit(NamedTuple):
    """One comparison at a shape."""

    title: str
    sample: Tensors
    finding: Finding
    is_repeated: bool = False

    @property
    def where(self) -> str:
        return f"at {self.title}{AGAIN if self.is_repeated else ''}"


@dataclass(frozen=True)
class AtShapes(Finding):
    suspects: Sequence[Shape] = ()  # the shape that has failed, or those at which a tensor is near its limit


@contextmanager
def naming(title: str) -> Iterator[None]:
    """An error of ours within the block names the shape."""
    try:
        yield
    except JobError as error:
        raise type(error)(f"at {title}: {error}") from error


def require_same_tensors(other: Tensors, sample: Tensors) -> None:
    """The limits follow the sample's types."""
    if {key: x.dtype for key, x in other.items()} != {key: x.dtype for key, x in sample.items()}:
        raise InvalidInput(f"it has {described(other)}, but needs the names and types of {described(sample)}")


def in_two_orders(own: T, further: Sequence[T]) -> Iterator[tuple[T, bool]]:
    """Each shape, and whether it has been visited. `own` has been, and in the second round each follows another one."""
    yield from ((each, False) for each in further)
    yield from ((each, True) for each in [own, *reversed(further)])


def visit(shape: Shape, *, is_repeated: bool) -> Visit:
    """One step of `given.program`, whose state is then put back. No step at that shape comes directly before it."""
    given, step = shape.given, shape.given.step
    first = Point(step.sample, zero_init_replacements(step) if step.training else {})
    point = given.second if is_repeated and given.second else first
    with given.program.restoring_state(like=step):
        found = compare_steps(given, ReferenceState({}), [point])
    # In inference every weight is among them, and has not moved.
    found = [each for each in found if step.training or each.measured.size or not each.passed]
    comparisons = [dataclasses.replace(each, when="") for each in found]  # the step's number says nothing here
    return Visit(shape.title, point.batch, _with_arguments(given, conclude(comparisons, given.rules)), is_repeated)


def fault_with_randomness(shape: Shape, executable: Executable) -> Visit | None:
    """The reference cannot follow the job's own program, if a second one is compared. But it must give numbers."""
    step = shape.given.step
    with executable.restoring_state(like=step):
        outcome, *_ = executable.run(BatchSource.repeating(step.sample), step.device_iterations, schedule=Schedule(0.0))
        tensors = {**outcome.outputs, **executable.live_state().weights}
        wrong = [key for key, x in tensors.items() if x.isnan().any()]
    reason = f"the job's own program leaves a NaN in {listing(wrong)}"
    return Visit(shape.title, step.sample, Finding(Check(False, reason=reason))) if wrong else None


def visit_alone(shape: Shape) -> Visit:
    """For a program that was compiled for this shape."""
    given = shape.given
    return Visit(shape.title, given.step.sample, _with_arguments(given, parity.check(given)))


def _with_arguments(given: Given, finding: Finding) -> Finding:
    """The outputs' types, and what the step does to its arguments, may depend on the shape too."""
    if finding.check.passed is False:
        return finding
    found = arguments.check(dataclasses.replace(given, executable=given.program))
    return found if found.check.passed is False else finding


def concluded(visits: Iterable[Visit], rules: Rules) -> Finding:
    """It stops at the first visit that fails, and passes only if each shape could be judged."""
    comparisons: list[Comparison] = []
    verdicts: dict[str, Check] = {}
    for each in visits:
        check = each.finding.check
        comparisons += _labelled(each.finding.comparisons, each.where)
        if check.passed is False:
            reason = f"{each.where} ({described(each.sample)}): {check.reason}"
            failed = Finding(dataclasses.replace(check, reason=reason), comparisons)
            return failed.adding(RIGHT_AT_FIRST) if each.is_repeated else failed
        if check.passed or each.title not in verdicts:
            verdicts[each.title] = check
    for title, check in verdicts.items():
        if check.passed is None and title != OWN:
            return Finding(Check.not_run(f"at {title}, {check.reason}"), comparisons)
    further = [title for title in verdicts if title != OWN]
    notes = [f"compared at {', '.join(further)}"]
    if noisy := [title for title in further if (verdicts[title].unjudged or 0) > (verdicts[title].judged or 0)]:
        notes.append(f"most tensors were too noisy to judge at {', '.join(noisy)}")
    return conclude(comparisons, rules).noting(notes)


def described(sample: Tensors) -> str:
    return ", ".join(f"{key} {kind}" for key, kind in signature(sample).items())


def compiled_note(titles: Sequence[str] | None) -> str:
    """`titles` are the shapes at which one program was compiled again. None stands for a device with static shapes."""
    if titles is None:
        return "this device has static shapes, so it compiled a program for each"
    if not titles:
        return "one program took them all, without compiling again"
    return f"the program was compiled again at {', '.join(titles)}"


def suspects_among(shapes: Mapping[str, Shape], visits: Sequence[Visit]) -> list[Shape]:
    """Each has the batch of its visit as its sample, and the axes that had varied by then."""
    found: dict[str, Shape] = {}
    samples = [shapes[OWN].given.step.sample]
    for each in visits:
        samples.append(each.sample)
        given = shapes[each.title].given
        step = after_shapes(given.step, samples)
        has_failed = each.finding.check.passed is False
        suspect = Shape(each.title, dataclasses.replace(given, step=step, agrees=not has_failed, in_doubt=True))
        if has_failed:
            return [suspect]
        if given.rules.format.is_narrow or is_in_doubt(each.finding.comparisons):
            found[each.title] = suspect
    return list(found.values())


def after_shapes(step: Step, samples: Sequence[Tensors]) -> Step:
    """On the last sample. A program of it is like one that has been given the earlier ones."""
    axes = {}
    for key, x in samples[-1].items() if step.takes_any_shape else ():
        shapes = [each[key].shape for each in samples if each[key].ndim == x.ndim]
        axes[key] = [axis for axis, lengths in enumerate(zip(*shapes)) if len(set(lengths)) > 1]
    return dataclasses.replace(step, sample=samples[-1], varied_axes=axes)


def follow(check: Callable[[Given], Finding], found: AtShapes, given: Given) -> Finding:
    """Runs `check` where `shapes` has failed. Otherwise it runs on the sample, and then at each shape in doubt."""
    findings = [] if found.check.passed is False else [check(given)]
    for title, there in found.suspects:
        if all(each.check.passed for each in findings):
            findings.append(_at(title, there, check(there)))
    *earlier, last = findings
    comparisons = [each for finding in findings for each in finding.comparisons]
    if not (earlier and last.check.passed):
        return dataclasses.replace(last, comparisons=comparisons)
    notes = [*earlier[0].check.notes, f"also run at {listing(title for title, _ in found.suspects)}"]
    whole = conclude(comparisons, given.rules)
    return whole.noting([note for note in notes if note not in whole.check.notes])


def _at(title: str, given: Given, finding: Finding) -> Finding:
    check = dataclasses.replace(finding.check, reason=f"at {title}, {finding.check.reason}")
    failed_step = given.step if check.passed is False else None
    return Finding(check, _labelled(finding.comparisons, f"at {title}"), failed_step)


def _labelled(comparisons: Sequence[Comparison], where: str) -> list[Comparison]:
    return [dataclasses.replace(each, when=f"{each.when} {where}") for each in comparisons]
