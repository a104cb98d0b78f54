"""One job's MLflow run."""

import importlib
import json
import logging
import math
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from runner.errors import CannotWrite, describe
from runner.protocol.events import Evaluated, Event, Steps, Update
from runner.protocol.result import Result, flattened, settings_of
from runner.reports import markdown, quantization, wording
from runner.reports.controls import without_controls
from runner.storage.results import JOB_TEXTS, RESULT, read_tensors, write_result
from runner.storage.secrets import SECRETS
from runner.tracking.store import open_experiment

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

STATUS = {"passed": "FINISHED", "interrupted": "KILLED"}  # any other verdict is FAILED
FLUSH_EVERY_S = 10.0
EVERY_STEP_UP_TO = 1000
LONGEST_KEY, LONGEST_VALUE = 250, 5000
LONGEST_TABLE = 5000  # rows: the browser loads a table whole
UNRECORDED = "MLflow did not record all of this job"
NO_FILES = "only its files are missing"
PARENT_TAG = "mlflow.parentRunId"

Point = tuple[str, float, int, int]  # name, value, time in ms, step


class Tracker:
    """Talks to MLflow on a thread of its own, so that neither its import nor a slow store holds up the worker."""

    def __init__(
        self, result: Result, folder: Path, parent_run: Callable[[], str | None] | None = None, *, enabled: bool = True
    ) -> None:
        """Given a result that has a verdict, it completes that result's run."""
        self._result, self._folder, self._parent_run = result, folder, parent_run
        self._thread = ThreadPoolExecutor(1, "mlflow")
        self._started = _now()
        self._points: list[Point] = []
        self._flushed = time.monotonic()
        self._failure: str | None = None
        self._files_failure: str | None = None
        self._run = ""  # until it is open
        self._earlier_losses = list(result.losses)
        if enabled:
            self._thread.submit(self._attempt, self._start)
            self._thread.submit(importlib.import_module, "matplotlib.figure")  # while the worker is still starting

    def follow(self, event: Event) -> None:
        if isinstance(event, Update) and event.device:
            self._submit(lambda: self._log(tags=_tags_of_placement(self._result)))
        elif isinstance(event, Evaluated):
            self._points += _evaluation_points({"step": event.step, **event.metrics})
            self._flush()
        elif isinstance(event, Steps):
            first, now = event.first, _now()
            for name, values in event.metrics.items():
                self._points += [(name, values[step - first], now, step) for step in _thinned(first, len(values))]
            if time.monotonic() - self._flushed > FLUSH_EVERY_S:
                self._flush()

    def finish(self) -> str | None:
        """Record the result and close the run. Returns what went wrong, if anything did."""
        self._flush()
        self._submit(self._log_result)
        self._submit(lambda: self._store(self._log_files))
        self._thread.submit(self._attempt, self._close)
        self._thread.shutdown()
        return self._failure or self._files_failure

    def _submit(self, work: Callable[[], object]) -> None:
        """After a failure nothing more is sent: each call to a dead server would wait out its retries."""
        self._thread.submit(self._attempt, lambda: work() if self._run and not self._failure else None)

    def _close(self) -> None:
        if self._run:
            self._client.set_terminated(self._run, STATUS.get(self._result.verdict, "FAILED"))

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            log.exception("MLflow failed")
            self._failure = self._failure or SECRETS.scrub(describe(error))

    def _store(self, upload: Callable[[], object]) -> None:
        self._files_failure = self._files_failure or store_files(upload)

    def _flush(self) -> None:
        points, self._points = self._points, []
        self._flushed = time.monotonic()
        self._submit(lambda: self._log(points))

    def _start(self) -> None:
        self._client, experiment = open_experiment()
        tags = {"mlflow.source.name": "runner", **_tags_of_placement(self._result)}
        if parent := self._parent_run and self._parent_run():
            tags[PARENT_TAG] = parent
        self._run = self._result.mlflow_run_id or self._client.create_run(experiment, self._started, tags).info.run_id
        self._result.mlflow_run_id = self._run
        config = self._result.asked_config
        # A param cannot change, and the batch's size is not known yet.
        self._log(params={key: value for key, value in settings_of(config).items() if key != "batch_size"}, tags=tags)
        self._store(lambda: self._client.log_text(self._run, yaml.safe_dump(config, sort_keys=False), "config.yaml"))
        if self._earlier_losses:
            logged = {point.step for point in self._client.get_metric_history(self._run, "loss")}
            self._log([("loss", x, _now(), step) for step, x in enumerate(self._earlier_losses) if step not in logged])
            logged = {point.step for point in self._client.get_metric_history(self._run, "eval.loss")}
            self._log([p for each in self._result.evaluations for p in _evaluation_points(each) if p[3] not in logged])

    def _log_result(self) -> None:
        result = self._result
        metrics = {name: value for name, value in result.metrics.items() if not (name == "loss" and result.losses)}
        metrics |= quantization.metrics(result)
        tags = {name: getattr(result, name) for name in ("verdict", "evidence", "stage", "message", "known_failure")}
        tags |= {"started_at": result.started_at, "finished_at": result.finished_at}
        tags["cache_hit"] = str(result.cache_hit).lower()
        tags |= dict(flattened({"version": result.versions, "provenance": result.provenance}))
        tags |= {"folder": self._folder, "mlflow.note.content": markdown.summary(result)}
        # The list of runs shows no tag and no metric until the user asks for it. It cuts off the end of a long name.
        tags["mlflow.runName"] = f"{wording.outcome(result)}: {wording.title_in_sweep(result)}"
        for name, check in result.checks.items():
            tags[f"check.{name}"] = check.status
            numbers = {"": check.passed, ".value": check.value, ".limit": check.limit}
            numbers |= {".largest_error": check.largest_error, ".widest_limit": check.widest_limit}
            metrics |= {f"check.{name}{part}": float(number) for part, number in numbers.items() if number is not None}
        size = {key: value for key, value in result.config.items() if key == "batch_size"}
        points: list[Point] = []
        if located := result.located:
            for name in ("module", "type", "phase", "alone", "operator"):
                tags[f"located.{name}"] = getattr(located, name)
            errors = [suspect.error for suspect in located.tried if suspect.wrong and suspect.error is not None]
            points += [("located.error", error, _now(), depth) for depth, error in enumerate(errors)]
        for side, losses in result.loss_curves.items():
            points += [(f"compared_loss.{side}", loss, _now(), step) for step, loss in enumerate(losses)]
        self._log(points, metrics=metrics, tags=tags, params=size)

    def _log_files(self) -> None:
        from runner.reports import pictures  # loading NumPy would slow down --help

        with suppress(CannotWrite, OSError):
            write_result(self._result, self._folder / RESULT)
        for name in (*JOB_TEXTS, "report.html", pictures.COMPARISON):
            if (self._folder / name).exists():
                self._client.log_artifact(self._run, str(self._folder / name))
        for name, key in {"profile": "profile", "repro": "locate"}.items():  # without its key, it is the user's folder
            if self._result.config.get(key) and (self._folder / name).is_dir():
                self._client.log_artifacts(self._run, str(self._folder / name), name)
        tables = _tables(self._result, self._folder)
        with tempfile.TemporaryDirectory() as folder:
            for name, rows in tables.items():
                content = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}
                Path(folder, name).write_text(json.dumps(content))
            pictures.draw(self._result, Path(folder))
            pictures.draw_layers(self._result, read_tensors(self._folder), Path(folder))
            self._client.log_artifacts(self._run, folder)
        self._log(tags={"mlflow.loggedArtifacts": json.dumps([{"path": name, "type": "table"} for name in tables])})

    def _log(self, points: Sequence[Point] = (), **fields: Mapping[str, Any]) -> None:
        log_batch(self._client, self._run, points, **fields)


def store_files(upload: Callable[[], object]) -> str | None:
    """Returns what went wrong. Artifacts have a store of their own, whose failure must not cost metrics and tags."""
    try:
        upload()
    except Exception as error:
        log.exception("MLflow's artifact store failed")
        return f"{NO_FILES} ({SECRETS.scrub(describe(error))})"
    return None


def lacks_only_files(failure: str) -> bool:
    return failure.startswith(NO_FILES)


def record_late(result: Result, folder: Path, parent_run: Callable[[], str | None] | None) -> str | None:
    """Complete or make the run of a job that has ended. Returns what went wrong, if anything did."""
    client, _ = open_experiment()
    earlier = result.mlflow_run_id
    result.mlflow_run_id = earlier if earlier and find_run(client, earlier) else None
    result.warnings = [warning for warning in result.warnings if not warning.startswith(UNRECORDED)]
    if failure := Tracker(result, folder, parent_run).finish():
        result.mlflow_run_id = result.mlflow_run_id or earlier
        result.warnings.append(f"{UNRECORDED}: {failure}")
    write_result(result, folder / RESULT)
    return failure


def sync_advice(folder: Path) -> str:
    return f"Later, run: python -m runner sync {shlex.quote(str(folder))}"


def is_recorded(result: Result) -> bool:
    """Whether the store that is in use now has a complete run of this result."""
    if not result.mlflow_run_id or any(warning.startswith(UNRECORDED) for warning in result.warnings):
        return False
    run = find_run(open_experiment()[0], result.mlflow_run_id)
    return run is not None and run.info.status != "RUNNING" and "verdict" in run.data.tags


def find_run(client: "MlflowClient", run: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        found = client.get_run(run)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return found if found.info.lifecycle_stage == "active" else None


def log_batch(
    client: "MlflowClient",
    run: str,
    points: Sequence[Point] = (),
    metrics: Mapping[str, float] | None = None,
    params: Mapping[str, object] | None = None,
    tags: Mapping[str, object] | None = None,
) -> None:
    """Log in one call, adjusting names and lengths to MLflow's limits."""
    from mlflow.entities import Metric, Param, RunTag

    points = [*points, *((name, value, _now(), 0) for name, value in (metrics or {}).items())]
    # A NaN breaks the run's page, and an infinity is stored as a finite number.
    finite = [point for point in points if math.isfinite(point[1])]
    tags = {**(tags or {}), **{f"non_finite.{p[0]}": p[1] for p in points if not math.isfinite(p[1])}}
    client.log_batch(
        run,
        [Metric(_key(name), value, when, step) for name, value, when, step in finite],
        [Param(_key(key), _value(value)) for key, value in (params or {}).items()],
        [RunTag(_key(key), _value(value)) for key, value in tags.items() if value is not None],
    )


def _evaluation_points(evaluation: Mapping[str, Any]) -> list[Point]:
    """At the number of the last step before it, which counts from 0."""
    figures = {name.removeprefix("eval_"): x for name, x in evaluation.items() if name != "step" and x is not None}
    return [(f"eval.{name}", x, _now(), int(evaluation["step"]) - 1) for name, x in figures.items()]


def _thinned(first: int, count: int) -> list[int]:
    """Which of an event's steps are logged. A store takes longer over a point than a device over a small step."""
    steps = range(first, first + count)
    return [step for step in steps if step < EVERY_STEP_UP_TO or step == steps[-1]]


def _tables(result: Result, folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Written as `log_table` would, which reads the whole run and goes through pandas for each."""
    checks = [
        {"check": name, "result": check.status, "value": wording.number(check.value)}
        | {"limit": wording.number(check.limit), "detail": "; ".join(filter(None, [check.reason, *check.notes]))}
        for name, check in result.checks.items()
    ]
    tables = {"checks.json": checks, "top5.json": list(wording.top5_rows(result.predictions))}
    tables["generated.json"] = result.generated
    tables["located.json"] = [
        vars(suspect) | {"error": wording.number(suspect.error), "limit": wording.number(suspect.limit)}
        for suspect in (result.located.tried if result.located else [])
    ]
    tables["quantization.json"] = [
        {"module": layer.name, "error": wording.number(layer.error)} for layer in quantization.layers(result)
    ]
    tables["operators.json"] = wording.profile_rows(result)
    tables["tensors.json"] = sorted(read_tensors(folder), key=lambda row: row["result"] != "failed")[:LONGEST_TABLE]
    return {name: rows for name, rows in tables.items() if rows}


def _tags_of_placement(result: Result) -> dict[str, str]:
    device = result.device
    tags = {**result.tags, "mlflow.runName": wording.title_in_sweep(result), "device.requested": device.requested}
    if device.executed_on:
        tags |= {"device.executed_on": device.executed_on, "stand_in": str(device.stand_in).lower()}
    return tags


def _key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)[:LONGEST_KEY]


def _value(value: object) -> str:
    return without_controls(str(value))[:LONGEST_VALUE]


def _now() -> int:
    return int(time.time() * 1000)
