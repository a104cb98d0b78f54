"""Where MLflow keeps the runs."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from runner import garbage

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{Path('mlflow.db').absolute()}"


def open_experiment() -> tuple["MlflowClient", str]:
    """A client, and the id of the experiment. Importing MLflow takes seconds, so it happens here."""
    os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")  # or it prints to the terminal
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its default waits minutes for a dead server
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    with garbage.uncollected():
        return _open(tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner")


@functools.cache
def _open(uri: str, name: str) -> tuple["MlflowClient", str]:
    from mlflow import MlflowClient

    def connect() -> tuple[MlflowClient, str]:
        client = MlflowClient(uri)
        existing = client.get_experiment_by_name(name)
        return client, existing.experiment_id if existing else client.create_experiment(name, tags=_KIND)

    if not uri.startswith(SQLITE):
        return connect()
    with FileLock(f"{uri.removeprefix(SQLITE)}.lock"):  # two processes would both create its tables
        return connect()


# Without it the UI opens the experiment in its view for language-model traces.
_KIND = {"mlflow.experimentKind": "custom_model_development"}
