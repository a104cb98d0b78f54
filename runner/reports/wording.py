"""The words that every report uses, so that a stand-in reads the same everywhere."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from runner.protocol.job import DEVICE_MODES, WORKER_PACKAGES
from runner.protocol.result import LOCATABLE, Check, Located, Provenance, Result, missing_comparisons

LOCATE_HINT = "Add locate=true to find the module at fault and to get a reproducer."
INCIDENTAL_LIBRARIES = {"runner", *WORKER_PACKAGES} - {"torch"}
EVIDENCE = {
    "matched": "matched eager PyTorch",
    "ran": "ran, but was not compared with eager PyTorch",
    "compiled": "compiled; nothing was executed",
    "lowered": "was lowered by the vendor's tools; nothing was compiled to a program, and nothing was executed",
}


def title(result: Result) -> str:
    device = result.device
    place = f"{device.executed_on} (STAND-IN for {device.requested})" if device.stand_in else device.requested
    return f"{result.model} {result.mode} on {place}"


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
    if result.verdict == "passed" and _has_random_weights(result):
        remarks.append(f"The {'initial ' if result.mode == 'train' else ''}weights are random.")
    if result.device.stand_in:
        remarks.append(f"A stand-in says nothing about {result.device.requested}.")
    return " ".join([f"{line.rstrip('.')}.", *remarks]) if remarks else line


def _what_was_shown(result: Result) -> str:
    """With what the job has left out, if it asked for less than the default."""
    shown = EVIDENCE[result.evidence or "ran"]
    layers = result.checks.get("layers")
    if result.evidence == "matched" and layers and layers.passed is None:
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


def sensitivity(result: Result) -> str | None:
    """How small a fault the sharpest comparison would have caught, if the job matched."""
    subjects = {"layers": "in one layer", "parity": "in the whole step's results"}
    for name, where in subjects.items():
        check = result.checks.get(name)
        if result.evidence == "matched" and check and check.passed and check.widest_limit and check.median_limit:
            typical, widest = (f"{float(f'{100 * x:.2g}'):g}%" for x in (check.median_limit, check.widest_limit))
            line = f"Sensitivity: an error of {typical} {where} would have been caught"
            return f"{line}." if typical == widest else f"{line} in a typical tensor. The widest limit is {widest}."
    return None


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


def status(check: Check) -> str:
    return {True: "passed", False: "failed", None: "not run"}[check.passed]


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float | None, missing: str = "nan") -> str:
    """None is how a stored result holds NaN."""
    return missing if share is None else f"{share:.1%}"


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
