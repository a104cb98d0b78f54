"""Where MLflow keeps the runs."""

import functools
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from runner.errors import InvalidInput
from runner.host import gc_tuning

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
# Without it the UI opens the experiment in its view for language-model traces.
KIND = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    from sqlalchemy import URL  # only it knows whether its version would decode a `%` in the path

    own = URL.create("sqlite", database=str(Path("mlflow.db").absolute()))
    return os.environ.get("MLFLOW_TRACKING_URI") or own.render_as_string()


def database_file(uri: str) -> Path | None:
    from sqlalchemy import make_url

    return Path(str(make_url(uri).database)) if uri.startswith(SQLITE) else None


def open_experiment() -> tuple["MlflowClient", str]:
    """A client, and the id of the experiment. Importing MLflow takes seconds, so it happens here."""
    os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")  # or it prints to the terminal
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its default waits minutes for a dead server
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    with gc_tuning.uncollected():
        return _open(tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner")


@functools.cache
def _open(uri: str, name: str) -> tuple["MlflowClient", str]:
    from mlflow import MlflowClient

    file = database_file(uri)
    with FileLock(f"{file}.lock") if file else nullcontext():  # two processes would both create its tables
        client = MlflowClient(uri)
        existing = client.get_experiment_by_name(name)
        if existing and existing.lifecycle_stage == "deleted":
            raise InvalidInput(
                f"the MLflow experiment {name!r} is deleted. Set MLFLOW_EXPERIMENT_NAME to another, or restore it: "
                f"mlflow experiments restore --experiment-id {existing.experiment_id}"
            )
        # MLflow decodes its default, which is a plain path, as if it were a URI.
        artifacts = Path("mlruns").absolute().as_uri() if file and re.search("[%?#]", str(Path.cwd())) else None
        return client, existing.experiment_id if existing else client.create_experiment(name, artifacts, KIND)
