"""The words that every report uses, so that a stand-in reads the same everywhere."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from runner.protocol.job import DEVICE_MODES, WORKER_PACKAGES
from runner.protocol.result import (
    COMPARISONS,
    LOCATABLE,
    ON_A_SECOND_PROGRAM,
    Check,
    Located,
    Provenance,
    Result,
    missing_comparisons,
)

LOCATE_HINT = "Add locate=true to find the module at fault and to get a reproducer."
FALLBACKS_SHOWN = 3
NAN_IN_EAGER = "NaN in eager PyTorch itself"  # in the reason of a check that blames the model
SHORT_OF_A_MATCH = {"ran": ", not compared", "compiled": ", only compiled", "lowered": ", only lowered"}
INCIDENTAL_LIBRARIES = {"runner", *WORKER_PACKAGES} - {"torch"}
EVIDENCE = {
    "matched": "matched eager PyTorch",
    "ran": "ran, but was not compared with eager PyTorch",
    "compiled": "compiled; nothing was executed",
    "lowered": "was lowered by the vendor's tools; nothing was compiled to a program, and nothing was executed",
}


def title(result: Result) -> str:
    device = result.device
    place = f"{device.executed_on} (STAND-IN for {device.requested})" if device.stand_in else device_name(result)
    mode = result.config.get("mode", {})
    plan = f" ({mode['parallel']} on {mode.get('replicas')} ranks)" if mode.get("parallel") else ""
    return f"{result.model} {result.mode} on {place}{plan}"


def device_name(result: Result) -> str:
    """With its compiler, where the device's name leaves that open. The config has it even if no worker has started."""
    name = result.device.requested
    compiler = result.config.get("device", {}).get("compiler")
    compiler = compiler or (None if result.device.stand_in else result.provenance.get("compiler"))
    return f"{name} with {compiler}" if compiler and compiler != name else name


def outcome(result: Result) -> str:
    """The verdict and the largest error, in few enough letters for a narrow column."""
    compared = [check for name, check in result.checks.items() if name in COMPARISONS]
    failed = [check for check in compared if check.passed is False]
    words: str = result.verdict
    if result.verdict == "passed" and result.device.stand_in:
        words = "stand-in passed"
    elif result.verdict == "passed" and result.mode not in DEVICE_MODES:
        words += SHORT_OF_A_MATCH.get(result.evidence or "", "")
    errors = [check.largest_error for check in failed or compared if check.largest_error is not None]
    if not errors or not (failed or result.verdict == "passed"):  # a small error would read as the failure's cause
        return words
    error = max(errors)
    return f"{words} {error:.0e}".replace("e-0", "e-") if 0 < error < 0.001 else f"{words} {error:.2g}"


def title_in_sweep(result: Result) -> str:
    return with_remark(title(result), Provenance.of(result).varied)


def with_remark(text: str, remark: str | None) -> str:
    return f"{text} ({remark})" if remark else text


def moment(time: str | None) -> str:
    return f"{time[:10]} {time[11:16]} UTC" if time else ""


def verdict_line(result: Result) -> str:
    if result.verdict == "passed":
        line = f"PASSED: {title(result)} {_what_was_shown(result)}"
    elif result.verdict == "skipped":
        line = f"SKIPPED: {title(result)}: {result.known_failure}"
    else:
        line = f"{result.verdict.upper()}: {title(result)}, at stage {result.stage}: {result.message}"
    remarks = []
    if fallbacks := Provenance.of(result).fallbacks:
        remarks.append(f"Not all of the step ran on the device: {_in_brief(fallbacks)}.")
    if result.verdict == "passed" and _has_random_weights(result):
        remarks.append(f"The {'initial ' if result.mode == 'train' else ''}weights are random.")
    if result.device.stand_in:
        remarks.append(f"A stand-in says nothing about {result.device.requested}.")
    return " ".join([f"{line.rstrip('.')}.", *remarks]) if remarks else line


def _in_brief(fallbacks: Sequence[str]) -> str:
    """The reason of a graph break is a long sentence, which the warning has."""
    kinds = dict.fromkeys("graph breaks" if each.startswith("graph break") else each for each in fallbacks)
    shown = [textwrap.shorten(each, 60, placeholder=" ...") for each in list(kinds)[:FALLBACKS_SHOWN]]
    return ", ".join(shown) + (f" and {len(kinds) - len(shown)} more" if len(kinds) > len(shown) else "")


def _what_was_shown(result: Result) -> str:
    """With what the job has left out, if it asked for less than the default."""
    shown = EVIDENCE[result.evidence or "ran"]
    if result.evidence == "matched" and (transform := result.config.get("model", {}).get("transform")):
        shown = f"with {transform} matched the original in eager PyTorch"
    layers = result.checks.get("layers")
    if result.evidence == "matched" and layers and layers.status == "not run":
        return f"{shown}, without the check layers ({layers.reason})"
    if result.evidence == "ran" and result.config.get("mode", {}).get("require") == "ran":
        missing = missing_comparisons(result.checks)
        if missing and "parity" not in missing:
            shown = f"ran and passed parity, but {' and '.join(missing)} could not be checked"
        return f"{shown} (mode.require=ran)"
    return shown


def _has_random_weights(result: Result) -> bool:
    weights = Provenance.of(result).weights
    return bool(weights and weights["source"] == "random")


def limits(result: Result) -> str | None:
    """Those that parity has met. The other checks' may be tighter, but are about programs that nobody will run."""
    parity = result.checks.get("parity")
    if not (parity and parity.passed) or parity.median_limit is None or parity.widest_limit is None:
        return None
    is_second = any(note.startswith(ON_A_SECOND_PROGRAM) for note in parity.notes)
    program = "a second program, not the job's own" if is_second else "the job's own program"
    typical, widest = (f"{float(f'{100 * x:.2g}'):g}%" for x in (parity.median_limit, parity.widest_limit))
    figures = f"{widest} at most" if typical == widest else f"{typical} for a typical tensor, {widest} at most"
    line = f"Limits for {program}: {figures}."
    if parity.judged is None or parity.unjudged is None:  # a result of an earlier release
        return line
    if not parity.unjudged:
        return f"{line} No tensor was too noisy to judge."
    verb = "was" if parity.unjudged == 1 else "were"
    return f"{line} {parity.unjudged} of {parity.judged + parity.unjudged} tensors {verb} too noisy to judge."


def failures_first(result: Result) -> dict[str, Check]:
    return dict(sorted(result.checks.items(), key=lambda item: item[1].passed is not False))


def diagnosis(result: Result) -> list[str]:
    """What a failure means, beyond the checks' own reasons."""
    provenance = Provenance.of(result)
    lines = [f"{provenance.at_fault_reason}."] if provenance.at_fault_reason else []
    if provenance.at_fault not in ("exporter", "replacement") and (explanation := _parity_alone(result)):
        lines.append(explanation)
    return lines


def _parity_alone(result: Result) -> str | None:
    failed = [name for name, check in result.checks.items() if name in COMPARISONS and check.passed is False]
    if failed != ["parity"] or NAN_IN_EAGER in str(result.checks["parity"].reason):
        return None
    layers = result.checks.get("layers")
    if not (layers and layers.passed):
        return "parity compares the whole step, so it names no layer. The check layers does, but it was not run."
    line = (
        "Of the comparisons, only parity failed. The whole step is wrong, though each layer is right in the copy that "
        "the check layers compiles. Look for a fusion across layers, memory that is reused too early, a value kept "
        "from an earlier call, or small errors that add up."
    )
    tolerance = result.config.get("mode", {}).get("tolerance")
    return line if tolerance is None else f"{line} mode.tolerance={tolerance} may also be less than rounding needs."


def next_step(result: Result) -> str | None:
    """For a failure that is not located yet."""
    if could_be_located(result) and Provenance.of(result).at_fault != "replacement":
        return LOCATE_HINT
    if result.verdict in ("error", "crashed", "timeout"):
        return "Read worker.log in the job's folder, which has all that the worker printed."
    if not result.located and any(check.passed is False and check.judged for check in result.checks.values()):
        return "Read tensors.csv in the job's folder, which has each compared tensor with its worst element."
    return None


def inputs(result: Result) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in (Provenance.of(result).inputs or {}).items())


def environment_line(result: Result) -> str:
    """The SDK's versions, and what it runs on."""
    versions = [f"{name} {version}" for name, version in result.versions.items() if name not in INCIDENTAL_LIBRARIES]
    found = [f"{key}: {x}" for key in ("accelerator", "boards", "providers") if (x := result.provenance.get(key))]
    return "; ".join([", ".join(versions), *found])


def faulty_module_type(located: Located) -> str:
    """Leaves out the module's name, so that similar faults of different models fall into one group."""
    if located.operator:
        return f"{located.operator} ({located.phase or 'phase unknown'})"
    if located.alone:
        return f"{located.type} ({located.phase or 'phase unknown'})"
    return f"no module alone, within {located.type}" if located.module else "no module alone"


def stopped_in_the_device(result: Result) -> bool:
    """Whether the worker died or hung while it was compiling or running the job's model."""
    is_late = result.stage in ("compile", "run", "check") and result.mode not in DEVICE_MODES
    return result.verdict in ("crashed", "timeout") and is_late


def could_be_located(result: Result) -> bool:
    differs = any(result.checks[name].passed is False for name in LOCATABLE if name in result.checks)
    does_not_compile = result.verdict == "error" and result.stage in ("export", "compile")
    has_failed = differs or does_not_compile or stopped_in_the_device(result)
    return has_failed and result.mode not in DEVICE_MODES and not result.config.get("locate")


def known(result: Result) -> str:
    if not result.known_failure or result.verdict == "skipped":
        return ""
    if result.verdict != "passed":
        return f"known failure: {result.known_failure}"
    return "" if result.device.stand_in else f"now passes; was known to fail: {result.known_failure}"


def variant(settings: Mapping[str, object], keys: Sequence[str]) -> str:
    return " ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float | None, missing: str = "nan") -> str:
    """None is how a stored result holds NaN."""
    return missing if share is None else f"{share:.1%}"


def error_percent(error: float) -> str:
    """With three digits, since an error may be far below 0.1%."""
    return f"{number(100 * error)}%" if math.isfinite(error) else "not finite"


def input_name(prediction: dict[str, Any]) -> str:
    """A file without its folders. A text stays whole."""
    name = str(prediction["input"])
    return PurePath(name).name if PurePath(name).is_absolute() else name


def score(entry: dict[str, Any]) -> str:
    """That of a regression is no percentage."""
    return number(entry["score"]) if "score" in entry else percent(entry["probability"])


def guess(entry: dict[str, Any]) -> str:
    return f"{entry['label']} {score(entry)}"


def ranks(prediction: dict[str, Any]) -> list[tuple[str, str]]:
    """The device's guess beside the reference's, for each rank."""
    beside = prediction["reference_top5"]
    return [(guess(entry), guess(beside[rank]) if beside else "") for rank, entry in enumerate(prediction["top5"])]


def profile_rows(result: Result) -> list[dict[str, Any]]:
    return [row | {"ms": number(row["ms"]), "share": percent(row["share"], missing="")} for row in result.profile]


def top5_rows(predictions: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for prediction in predictions:
        for rank, (device, reference) in enumerate(ranks(prediction), start=1):
            yield {"rank": rank, "device": device, "reference": reference, "input": prediction["input"]}
