"""`python -m runner ui`: MLflow's UI on the store that runs write to, for this machine alone."""

import argparse
import os
import socket
import sys

from runner.errors import InvalidInput, describe
from runner.tracking.store import database_file, open_experiment, tracking_uri

LOOPBACK = "127.0.0.1"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner ui", description="Open MLflow's UI on the runs.")
    parser.add_argument("--port", type=int, default=5000)
    port, uri = parser.parse_args(argv).port, tracking_uri()
    if obstacle := _obstacle(uri, port):
        raise InvalidInput(obstacle)
    try:
        _, experiment = open_experiment()
    except Exception as error:
        raise InvalidInput(f"cannot open MLflow's store: {describe(error)}") from error
    # Its front page leads to the view for language-model traces.
    page = f"http://{LOOPBACK}:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning"
    print(f"In a moment the runs will be at {page}\nCtrl-C stops the UI.", flush=True)
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # a pool of processes that viewing never needs
    server = ["server", "--backend-store-uri", uri, "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    return os.execv(sys.executable, [sys.executable, "-m", "mlflow", *server, "--uvicorn-opts=--log-level warning"])


def _obstacle(uri: str, port: int) -> str | None:
    if uri.startswith(("http://", "https://")):
        return "MLFLOW_TRACKING_URI names a server, which has a UI of its own: open that address in a browser"
    if (file := database_file(uri)) and not file.exists():
        return f"there are no runs in {file}; run a job from this folder first"
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError):
        return f"port {port} is not free; choose another with --port"
    return None
