"""A sweep's jobs, arranged once for the page, the Markdown, the CSV and the terminal."""

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.errors import normalized_message
from runner.protocol.job import GROUPS
from runner.protocol.result import EXIT_CODES, Provenance, Result
from runner.reports import quantization, wording
from runner.storage.results import Entry

STAND_IN, KNOWN = "stand-in", "known failure"
FAILURES = [verdict for verdict, code in EXIT_CODES.items() if code]
OUTCOMES = ["passed", STAND_IN, *FAILURES, KNOWN, "skipped"]
BUILT_IN_DATA = ("samples", "synthetic")
FOLDER = "folder"  # the last resort, for jobs that differ only in a masked secret


class Heading(NamedTuple):
    name: str
    variant: str

    def __str__(self) -> str:
        return wording.with_remark(self.name, self.variant)


@dataclass(frozen=True)
class Row:
    """One job."""

    entry: Entry
    folder: str  # relative to the sweep's
    files: list[str]  # those of its folder that are worth a link
    model: Heading
    target: Heading  # the device and the mode

    @property
    def result(self) -> Result:
        return self.entry.result

    @property
    def variant(self) -> str:
        return f"{self.target.variant} {self.model.variant}".strip()

    @property
    def title(self) -> str:
        return wording.with_remark(wording.title(self.result), self.variant)

    @property
    def inputs(self) -> str:
        return wording.inputs(self.result)

    @property
    def outcome(self) -> str:
        """The verdict, except that a pass on a stand-in and a known failure each get a name of their own."""
        if self.result.verdict == "passed":
            return STAND_IN if self.result.device.stand_in else "passed"
        return KNOWN if self.result.known_failure and self.result.exit_code else self.result.verdict

    @property
    def status(self) -> str:
        """For a cell of the matrix."""
        result = self.result
        if self.outcome == "passed":
            fallbacks = ", with fallbacks" if Provenance.of(result).fallbacks else ""
            return f"passed{wording.SHORT_OF_A_MATCH.get(result.evidence or '', fallbacks)}"
        if not result.exit_code:
            return self.outcome
        remarks = [STAND_IN] if result.device.stand_in else []
        if result.known_failure:
            remarks.append("known")
        return wording.with_remark(f"{result.verdict} at {result.stage}", ", ".join(remarks))

    @property
    def message(self) -> str | None:
        """A located module alone would read as the device's fault."""
        blames_device = Provenance.of(self.result).at_fault in (None, "device")
        return self.result.located.message if self.result.located and blames_device else self.result.message

    def timing(self, name: str) -> float | None:
        """A stand-in's times are not the device's."""
        return None if self.result.device.stand_in else self.result.metrics.get(name)

    @property
    def speed_up(self) -> float | None:
        """How many times as fast as eager PyTorch on the host. None unless the job passed."""
        own, reference = self.timing("step_ms_p50"), self.timing("reference_step_ms")
        if not (own and reference and self.outcome == "passed"):
            return None
        return self.timing("speed_up") or (None if Provenance.of(self.result).withheld else reference / own)

    @property
    def top1(self) -> float | None:
        return self._score("top1_accuracy")

    @property
    def top5(self) -> float | None:
        return self._score("top5_accuracy")

    @property
    def eval_loss(self) -> float | None:
        return self._score("loss" if self.result.mode == "infer" else "eval_loss")

    @property
    def cost(self) -> dict[str, float]:
        return quantization.metrics(self.result)

    def _score(self, name: str) -> float | None:
        """That of the best weights, if training has kept them. Only one on the user's data counts."""
        if self.result.config.get("choice", {}).get("data") in BUILT_IN_DATA:
            return None
        value = self.result.metrics.get(f"best_{name}", self.result.metrics.get(name))
        return None if value is None or math.isnan(value) else value


class Column(NamedTuple):
    """Of the ranking."""

    title: str
    value: Callable[[Row], float | None]
    form: Callable[[float], str] = wording.number

    def text(self, row: Row) -> str:
        return "" if (value := self.value(row)) is None else self.form(value)


SCORES = (
    Column("top-1", lambda row: row.top1, wording.percent),
    Column("top-5", lambda row: row.top5, wording.percent),
    Column("evaluation loss", lambda row: row.eval_loss),
)
AGREEMENT = Column("top-1 agreement", lambda row: row.cost.get("top1_agreement"), wording.percent)
COSTS = (
    Column("output error", lambda row: row.cost.get("output_error"), wording.error_percent),
    Column("weights MB", lambda row: row.result.metrics.get("weights_mb")),
    Column("step ms", lambda row: row.timing("step_ms_p50")),
    Column("speed-up", lambda row: row.speed_up, lambda ratio: f"{wording.number(ratio)}\N{MULTIPLICATION SIGN}"),
)


class Overview:
    def __init__(
        self, folder: Path, entries: Sequence[Entry], unreadable: Sequence[str] = (), keys: Sequence[str] | None = None
    ) -> None:
        """`keys` tell the jobs apart. By default they are the fewest that do so in this sweep."""
        self.folder, self.unreadable = folder, unreadable
        keys = distinguishing_keys(entries) if keys is None else keys
        rows = [_row(entry, folder, keys) for entry in entries]
        self.rows = sorted(rows, key=lambda row: (natural(row.model), natural(row.target)))
        self.models = list(dict.fromkeys(row.model for row in self.rows))
        self.targets = sorted({row.target for row in self.rows}, key=natural)
        self.cells = {(row.model, row.target): row for row in self.rows}
        self.now_passing = [row for row in self.rows if row.outcome == "passed" and row.result.known_failure]
        self.skipped = [row for row in self.rows if row.outcome == "skipped"]
        self.quantized = [row for row in self.rows if row.result.quantization]
        results = [row.result for row in self.rows]
        self.started_at = min(filter(None, (result.started_at for result in results)), default=None)
        self.finished_at = max(filter(None, (result.finished_at for result in results)), default=None)
        self.tags, self.versions = _joined(each.tags for each in results), _joined(each.versions for each in results)

    @functools.cached_property
    def ranking(self) -> list[Row]:
        """The jobs that measured an accuracy, the quantized jobs, and the float jobs of the same model and mode."""
        compared = {(row.result.model, row.result.mode) for row in self.quantized}

        def is_ranked(row: Row) -> bool:
            is_float = "weights_mb" in row.result.metrics and not row.result.exit_code
            is_baseline = is_float and (row.result.model, row.result.mode) in compared
            return row.top1 is not None or bool(row.result.quantization) or is_baseline

        return sorted(filter(is_ranked, self.rows), key=_rank)

    @functools.cached_property
    def columns(self) -> Sequence[Column]:
        """With quantized jobs, size and speed stand beside the accuracy, or beside the agreement if there is none."""
        if not self.quantized:
            return SCORES
        agreement = [AGREEMENT] if any(row.top1 is None for row in self.quantized) else []
        return [column for column in (*SCORES, *agreement, *COSTS) if any(map(column.text, self.ranking))]

    def ranking_table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows, as text."""
        rows = [[row.title, row.status, *(column.text(row) for column in self.columns)] for row in self.ranking]
        return ["job", "verdict", *(column.title for column in self.columns)], rows

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        found = Counter(row.outcome for row in self.rows)
        return {outcome: found[outcome] for outcome in OUTCOMES}

    @property
    def headline(self) -> str:
        parts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count)
        return f"{wording.counted(len(self.rows), 'job')}: {parts}" if parts else "No job has a result"

    def passes(self, target: Heading) -> str:
        rows = [row for row in self.rows if row.target == target]
        evidence = Counter(row.result.evidence for row in rows if row.outcome == "passed")
        uncompared = evidence.total() - evidence["matched"]
        return f"{evidence.total()} of {len(rows)}" + (f", {uncompared} not compared" if uncompared else "")

    @functools.cached_property
    def causes(self) -> list[tuple[str, list[Row]]]:
        """The failures in groups. The cause that blocks the most models comes first."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.result.exit_code:
                groups.setdefault(cause(row.result), []).append(row)
        return sorted(groups.items(), key=lambda group: (-self.blocked(group[1]), -len(group[1])))

    @staticmethod
    def blocked(rows: Sequence[Row]) -> int:
        return len({row.result.model for row in rows})


def _rank(row: Row) -> tuple[float, ...]:
    """By accuracy, then by evaluation loss, then by the output's error, which is zero for a float model."""
    figures = (None if row.top1 is None else -row.top1, row.eval_loss, row.cost.get("output_error", 0.0))
    return tuple(math.inf if figure is None or math.isnan(figure) else figure for figure in figures)


def _joined(mappings: Iterable[dict[str, str]]) -> dict[str, str]:
    """For each name, all the values that it has."""
    values: dict[str, set[str]] = {}
    for name, value in (item for mapping in mappings for item in mapping.items()):
        values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(each)) for name, each in values.items()}


def cause(result: Result) -> str:
    """What failures have in common across models: the type of module, where that is located, or else the message."""
    failed = [name for name, check in result.checks.items() if check.passed is False and result.verdict == "failed"]
    module = wording.faulty_module_type(result.located) if result.located else None
    if failed and Provenance.of(result).at_fault == "exporter":
        return wording.with_remark("wrong graph from runner's exporter", module)
    if failed and Provenance.of(result).at_fault == "replacement":
        return wording.with_remark("wrong replacement", module)
    if failed:
        return f"wrong: {module}" if module else f"failed {' and '.join(failed)}"
    module = None if result.located and result.located.operator and result.verdict == "error" else module
    text = (result.message or "").replace(result.model, "MODEL") if len(result.model) > 6 else result.message or ""
    place = f", in {module}" if module else ""
    return f"{result.verdict} at {result.stage}{place}: {normalized_message(text)}"


def _row(entry: Entry, root: Path, keys: Sequence[str]) -> Row:
    result, known = entry.result, settings_and_folder(entry)
    of_target = [key for key in keys if key.startswith(("device.", "mode."))]
    device = result.device.requested if "device.compiler" in keys else wording.device_name(result)
    return Row(
        entry,
        os.path.relpath(entry.folder, root),
        [name for name in ("report.html", "worker.log", entry.file.name) if (entry.folder / name).exists()],
        Heading(result.model, wording.variant(known, [key for key in keys if key not in of_target])),
        Heading(f"{device} {result.mode}", wording.variant(known, of_target)),
    )


def natural(heading: Heading) -> list[str]:
    """resnet18 before resnet101."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(12), part) for part in heading]


def settings_and_folder(entry: Entry) -> dict[str, object]:
    return {**entry.settings, FOLDER: entry.folder.name}


def job_name(result: Result, variant: str) -> str:
    """The same whether or not a stand-in ran the job."""
    return wording.with_remark(f"{result.model} {result.mode} on {wording.device_name(result)}", variant)


def job_identity(entry: Entry, keys: Sequence[str]) -> tuple[str, ...]:
    result, known = entry.result, settings_and_folder(entry)
    return (result.model, result.device.requested, result.mode, *(str(known.get(key)) for key in keys))


def distinguishing_keys(*sweeps: Sequence[Entry]) -> list[str]:
    """As few config keys as it takes to tell the jobs within each sweep apart. A group comes before its own keys."""

    def distinct(keys: Sequence[str]) -> int:
        return sum(len({job_identity(entry, keys) for entry in entries}) for entries in sweeps)

    candidates = dict.fromkeys([*GROUPS, *(key for entries in sweeps for entry in entries for key in entry.settings)])
    keys: list[str] = []
    told_apart = distinct(keys)
    for key in [*candidates, FOLDER]:
        if told_apart < sum(map(len, sweeps)) and distinct([*keys, key]) > told_apart:
            keys.append(key)
            told_apart = distinct(keys)
    return keys
