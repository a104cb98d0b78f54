"""What changed from one sweep to another. docs/diff.md gives the reasons for these numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from runner.protocol.result import COMPARISONS, Provenance, Result, flattened
from runner.reports import wording
from runner.reports.sweep.overview import distinguishing_keys, job_identity, job_name, settings_and_folder
from runner.storage.results import Entry

Kind = Literal[
    "Newly failing",
    "Now a stand-in",
    "No longer compared",
    "Missing",
    "Drifted in numerics",
    "Slower",
    "Failing differently",
    "Newly passing",
    "New",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

FORWARD_DRIFT = {True: 1e-3, False: 5e-2}  # of a first loss or a probability, by whether both runs were in float32
CURVE_DRIFT = 0.1  # of the largest loss
ACCURACY_DRIFT = 0.05
PARITY_GROWTH, PARITY_SHARE = 10, 1 / 3  # an error that is this many times the old one, and this much of its limit
SLOWER_SHARE, SLOWER_MS, SPREADS = 0.25, 0.5, 3
MACHINE_NOISE = 0.9  # between processes on a shared virtual machine, which no single run can measure
RATIO_NOISE = 0.18  # the same for the speed-up
FEWEST_TIMED_STEPS = 3
# Each ratio to eager PyTorch, with the time of that eager step. The first is measured on the device's own hardware.
SPEED_UPS = {"same_place_speed_up": "same_place_step_ms", "speed_up": "reference_step_ms"}

# Parts of a result's provenance, by what a difference in them makes incomparable.
PROVENANCE = {
    "weights": ("weights.sha256",),
    "data": ("data.first_batch_sha256", "data.examples"),
    "hardware": ("hardware", "accelerator", "threads"),
}
# The config keys that change what is computed, in inference and in training, beyond what the provenance shows.
INFERENCE_KEYS = ("batch_size", "seed", "model.fp8", "model.scale")
WORK_KEYS = {
    "infer": INFERENCE_KEYS,
    "train": (*INFERENCE_KEYS, "optimizer", "mode.repeat_batch", "mode.epochs", "data.augment"),
    "generate": (*INFERENCE_KEYS, "mode.steps"),
}


@dataclass(frozen=True)
class Change:
    kind: Kind
    job: str
    detail: str = ""
    regression: bool = False


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    caveats: dict[str, list[str]]  # the jobs to which each applies
    compared: int
    changed: dict[str, list[str | None]]  # the tags and versions that differ, each with its old and new value

    @property
    def regressions(self) -> int:
        return sum(change.regression for change in self.changes)

    @property
    def headline(self) -> str:
        return f"{wording.counted(self.regressions, 'regression')}; {wording.counted(self.compared, 'job')} in both."


def compare(old: Sequence[Entry], new: Sequence[Entry], machine_noise: float | None = None) -> Comparison:
    """Jobs are paired by model, device, mode and whatever else varies within a sweep."""
    keys = distinguishing_keys(old, new)
    before, after = ({job_identity(entry, keys): entry for entry in sweep} for sweep in (old, new))
    changes: list[Change] = []
    caveats: dict[str, list[str]] = {}
    changed: dict[str, list[str | None]] = {}
    for identity, entry in (before | after).items():
        result = entry.result
        job = job_name(result, wording.variant(settings_and_folder(entry), keys))
        if identity not in after:
            changes.append(Change("Missing", job, f"was {result.verdict}", result.verdict != "skipped"))
        elif identity not in before:
            changes.append(Change("New", job, _state(result)))
        else:
            pair = _Pair(before[identity], entry, job, machine_noise)
            changes += pair.changes()
            changed |= changed_surroundings(before[identity].result, result)
            for caveat in pair.caveats():
                caveats.setdefault(caveat, []).append(job)
    return Comparison(changes, caveats, len(before.keys() & after.keys()), changed)


def changed_surroundings(old: Result, new: Result) -> dict[str, list[str | None]]:
    """The tags and versions that differ. A job that stops early lacks some versions, which is no change."""
    tags = {f"tags.{name}": [old.tags.get(name), new.tags.get(name)] for name in old.tags | new.tags}
    versions = {name: [old.versions.get(name), new.versions.get(name)] for name in old.versions if name in new.versions}
    return {name: values for name, values in (tags | versions).items() if values[0] != values[1]}


def change_lines(changed: dict[str, list[str | None]]) -> list[str]:
    return [f"{name} from {was or 'none'} to {now or 'none'}" for name, (was, now) in changed.items()]


class _Pair:
    def __init__(self, old: Entry, new: Entry, job: str, machine_noise: float | None) -> None:
        self._machine_noise = machine_noise
        self._old, self._new, self._job = old.result, new.result, job
        ours, theirs = (dict(flattened(result.provenance)) for result in (self._old, self._new))
        changed = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        self._unlike = [part for part, keys in PROVENANCE.items() if changed.intersection(keys)]
        self._other_keys = [k for k in old.settings | new.settings if old.settings.get(k) != new.settings.get(k)]

    def caveats(self) -> list[str]:
        return [f"not the same {name}" for name in (*self._unlike, *self._other_keys)]

    def changes(self) -> Iterator[Change]:
        old, new = self._old, self._new
        if new.verdict == "skipped" and old.verdict != "skipped":
            yield Change("Missing", self._job, f"skipped: {new.known_failure}")
        elif new.device.stand_in and old.device.executed_on and not old.device.stand_in:
            yield Change("Now a stand-in", self._job, f"ran on {new.device.executed_on}", regression=True)
        elif old.device.stand_in != new.device.stand_in or (old.verdict == "skipped" and new.verdict != "skipped"):
            # The earlier result said nothing about the device, so nothing has become worse, unless it is gone.
            if new.verdict == "passed" and not new.device.stand_in:
                yield Change("Newly passing", self._job, f"was {_state(old)}")
            else:
                lost = old.verdict == "passed" and new.device.executed_on is None
                yield Change("Newly failing" if lost else "New", self._job, _state(new), lost and not new.known_failure)
        elif old.verdict == new.verdict == "passed":
            yield from self._between_passes()
        elif old.verdict == "passed":
            yield Change("Newly failing", self._job, _state(new), regression=not new.known_failure)
        elif new.verdict == "passed":
            remark = " (on a stand-in)" if new.device.stand_in else ""
            yield Change("Newly passing", self._job, f"was {_state(old)}{remark}")
        elif (old.verdict, old.stage) != (new.verdict, new.stage):
            yield Change("Failing differently", self._job, f"was {old.verdict} at {old.stage}; now {_state(new)}")

    def _between_passes(self) -> Iterator[Change]:
        old, new = self._old, self._new
        if old.evidence == "matched" and new.evidence != "matched":
            reason = new.checks["parity"].reason if "parity" in new.checks else None
            yield Change("No longer compared", self._job, reason or wording.EVIDENCE[new.evidence or "ran"], True)
        in_both = [name for name in COMPARISONS if name in old.checks and name in new.checks]
        for name in in_both:
            if new.evidence == "matched" and old.checks[name].passed and new.checks[name].status == "not run":
                exemptions = ["other mode.layers"] if name == "layers" and "mode.layers" in self._other_keys else []
                yield self._gated("No longer compared", f"{name}: {new.checks[name].reason}", exemptions)
        changed_by = [key for key in self._other_keys if key.startswith(WORK_KEYS.get(new.mode, INFERENCE_KEYS))]
        differences = [*self._unlike, *changed_by]
        if drift := next(_drifts(old, new), None):
            exemptions = [f"other {part}" for part in differences if part != "hardware"]
            yield self._gated("Drifted in numerics", drift, exemptions)
        slower = None if new.device.stand_in else _slowdown(old, new, self._machine_noise)
        if slower:
            exemptions = [f"other {part}" for part in differences if part not in ("weights", "data", "seed")]
            if any(Provenance.of(result).beside_other_jobs for result in (old, new)):
                exemptions.append("timed beside other jobs")
            if min(Provenance.of(result).timed_steps or 0 for result in (old, new)) < FEWEST_TIMED_STEPS:
                exemptions.append("too few timed steps")
            if slower.share <= slower.noise:
                exemptions.append(f"within --noise={slower.noise:g}")
            yield self._gated("Slower", slower.detail, exemptions)

    def _gated(self, kind: Kind, detail: str, exemptions: Sequence[str]) -> Change:
        remark = f" (not counted: {', '.join(exemptions)})" if exemptions else ""
        return Change(kind, self._job, detail + remark, not exemptions)


def _drifts(old: Result, new: Result) -> Iterator[str]:
    in_float32 = all(Provenance.of(result).arithmetic == "fp32" for result in (old, new))
    limit = FORWARD_DRIFT[in_float32]
    for step, (was, now) in enumerate(zip(old.losses, new.losses, strict=False)):
        if abs(now - was) > (CURVE_DRIFT * max(map(abs, old.losses)) if step else limit * abs(was)):
            yield f"the loss in step {step + 1} went from {was:.5g} to {now:.5g}"
    yield from _drifts_of_metrics(old, new, limit)
    if "eval_loss" not in new.metrics:  # after training, every run has weights of its own
        for before, after in zip(old.predictions, new.predictions, strict=False):
            best, ranked = before["top5"][0], after["top5"]
            figure = "score" if "score" in best else "probability"  # a regression has a score
            was = best[figure]
            now = next((guess.get(figure) for guess in ranked if guess["index"] == best["index"]), 0)
            if was is not None and now is not None and abs(now - was) > limit * abs(was):
                yield f"the {figure} of {best['label']} for {after['input']} went from {was:.5g} to {now:.5g}"
    for was_said, said in zip(old.generated, new.generated, strict=False):
        if in_float32 and was_said["text"] != said["text"]:  # in 16 bits, a near tie often changes the text
            yield f"the text after {said['prompt']!r} went from {was_said['text']!r} to {said['text']!r}"
    earlier, later = _share_of_limit(old), _share_of_limit(new)
    if earlier is not None and later is not None and later > max(PARITY_GROWTH * earlier, PARITY_SHARE):
        yield f"parity's error went from {earlier:.1%} to {later:.1%} of its limit"


def _drifts_of_metrics(old: Result, new: Result, limit: float) -> Iterator[str]:
    was, now = old.metrics, new.metrics
    allowed = {"top1_accuracy": ACCURACY_DRIFT, "eval_loss": CURVE_DRIFT * max(map(abs, old.losses), default=0)}
    if new.mode == "infer" and "loss" in was:
        allowed["loss"] = limit * abs(was["loss"])
    if new.mode == "train" or len(old.predictions) == len(new.predictions):  # else they are means over other inputs
        for name, distance in allowed.items():
            if name in was and name in now and abs(now[name] - was[name]) > distance:
                yield f"{name} went from {was[name]:.5g} to {now[name]:.5g}"


def _share_of_limit(result: Result) -> float | None:
    parity = result.checks.get("parity")
    return parity.value / parity.limit if parity and parity.limit and parity.value is not None else None


class _Slowdown(NamedTuple):
    share: float
    noise: float  # the share up to which it is no regression
    detail: str


def _cancels_drift(name: str, old: Result, new: Result) -> bool:
    """A ratio does so if both its sides ran on the same hardware, unless eager PyTorch itself has changed.

    A busy machine slows eager PyTorch far more than a device, so a later, quiet run would seem to have lost speed.
    """
    eager, places = SPEED_UPS[name], {Provenance.of(result).reference_device or "cpu" for result in (old, new)}
    is_on_the_host = new.metrics.get("same_place_step_ms") == new.metrics.get(eager)  # as OpenVINO's CPU is
    is_of_other_hardware = len(places) > 1 or ("accelerator" in new.provenance and not is_on_the_host)
    needed = (name, f"{name}_low", f"{name}_high", eager)
    return (
        all(result.metrics.get(each, 0) > 0 for result in (old, new) for each in needed)
        and old.versions.get("torch") == new.versions.get("torch")
        and not (name == "speed_up" and is_of_other_hardware)
        and old.metrics[eager] <= (1 + MACHINE_NOISE) * new.metrics[eager]
    )


def _slowdown(old: Result, new: Result, noise: float | None) -> _Slowdown | None:
    was, now = (result.metrics.get("step_ms_p50") for result in (old, new))
    if not (was and now):
        return None
    steps = f"a step went from {wording.number(was)} to {wording.number(now)} ms"
    if name := next((each for each in SPEED_UPS if _cancels_drift(each, old, new)), None):
        noise = RATIO_NOISE if noise is None else noise
        before, after = old.metrics[name], new.metrics[name]
        share = before / after - 1
        is_clear = new.metrics[f"{name}_high"] < old.metrics[f"{name}_low"]
        is_slower = is_clear and share > min(RATIO_NOISE, noise) and share * was > SLOWER_MS
        detail = f"the speed-up over eager PyTorch fell from {before:.3g} to {after:.3g}; {steps}"
    else:
        noise = MACHINE_NOISE if noise is None else noise
        share = now / was - 1
        spread = max(result.metrics.get("step_ms_p90", 0) - result.metrics["step_ms_p50"] for result in (old, new))
        least = max(SPREADS * spread, min(SLOWER_SHARE, noise) * was, SLOWER_MS)
        is_slower = now - was > least
        detail = f"{steps}; noise is {wording.number(least)} ms"
    return _Slowdown(share, noise, detail) if is_slower else None


def _state(result: Result) -> str:
    if result.verdict == "passed":
        return "passed on a stand-in" if result.device.stand_in else "passed"
    failure = f"{result.verdict} at {result.stage}: {result.message}" if result.exit_code else result.verdict
    return " ".join(filter(None, [failure, wording.known(result)]))
