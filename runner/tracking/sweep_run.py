"""A sweep's MLflow run, which its jobs' runs are children of. A resumed sweep carries on with the same one."""

import functools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from runner.errors import InvalidInput, describe
from runner.protocol.result import EXIT_CODES
from runner.storage.files import write_text
from runner.storage.results import Entry
from runner.tracking.job_run import PARENT_TAG, UNRECORDED, lacks_only_files, log_batch, record_late, store_files
from runner.tracking.store import open_experiment

log = logging.getLogger(__name__)

FILE = "sweep.json"
FORMAT = 1


class ParentRun:
    """Opened when first asked for, so that MLflow loads while the first worker does."""

    def __init__(self, folder: Path, params: Mapping[str, object], *, enabled: bool = True) -> None:
        self._folder, self._params, self._enabled = folder, dict(params), enabled
        self._earlier = _stored_run(folder / FILE)
        self._run: str | None = None
        self._failure: str | None = None

    def __call__(self) -> str | None:
        if self._enabled and not self._run and not self._failure:
            try:
                self._run = self._open()
            except Exception as error:
                log.exception("MLflow failed")
                self._failure = describe(error)
        return self._run

    def complete_children(self, entries: Sequence[Entry]) -> None:
        """Record the results that a kill or an outage kept from MLflow, and close every child that is left open."""
        if not self():
            return
        client, _ = open_experiment()
        left_open = set(self._open_children())
        for entry in entries:
            result = entry.result
            unrecorded = result.mlflow_run_id is None or any(each.startswith(UNRECORDED) for each in result.warnings)
            if entry.has_result and (unrecorded or result.mlflow_run_id in left_open):
                self._failure = record_late(result, entry.folder, self) or self._failure
                if self._failure and not lacks_only_files(self._failure):
                    break
        for run in self._open_children():
            client.set_terminated(run, "KILLED")

    def close(self, exit_code: int, counts: Mapping[str, int], note: str, files: Sequence[Path]) -> str | None:
        """Returns what went wrong, if anything did."""
        if run := self():
            client, _ = open_experiment()
            tags = {"exit_code": exit_code, "mlflow.note.content": note}
            log_batch(client, run, metrics={f"jobs.{outcome}": count for outcome, count in counts.items()}, tags=tags)
            for file in files:
                failure = store_files(functools.partial(client.log_artifact, run, str(file)))
                self._failure = self._failure or failure
            client.set_terminated(run, {0: "FINISHED", EXIT_CODES["interrupted"]: "KILLED"}.get(exit_code, "FAILED"))
        return self._failure

    def _open(self) -> str:
        client, experiment = open_experiment()
        found = self._earlier and client.search_runs([experiment], f"attributes.run_id = '{self._earlier}'")
        if found:
            run = str(found[0].info.run_id)
            client.update_run(run, "RUNNING")
        else:
            run = str(client.create_run(experiment, run_name=f"sweep {self._folder.name}").info.run_id)
            write_text(self._folder / FILE, json.dumps({"format": FORMAT, "mlflow_run_id": run}, indent=2) + "\n")
        # Tags, because a resumed sweep may differ and MLflow's params cannot change.
        swept = {f"swept.{key}": values for key, values in self._params.items()}
        log_batch(client, run, tags={"mlflow.source.name": "runner", "folder": self._folder, **swept})
        return run

    def _open_children(self) -> Iterator[str]:
        client, experiment = open_experiment()
        query = f"tags.{PARENT_TAG} = '{self._run}' and attributes.status = 'RUNNING'"
        return (run.info.run_id for run in client.search_runs([experiment], query, max_results=10_000))


def _stored_run(path: Path) -> str | None:
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT:
            raise InvalidInput(f"{path} has format {stored['format']}, from a newer runner; use another folder")
        return f"{int(stored['mlflow_run_id'], 16):032x}"
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{path} is damaged; delete it to resume under a new MLflow run") from error
