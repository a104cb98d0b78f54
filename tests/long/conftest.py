import os
import subprocess
import sys

import pytest

from tests.processes import fetch, free_port, kill_with_children, wait_for


class Server:
    """MLflow's own, on loopback."""

    def __init__(self, store, artifacts):
        from mlflow import MlflowClient

        port = free_port()
        self.uri, self._process = f"http://127.0.0.1:{port}", None
        self.client = MlflowClient(self.uri)
        self._options = ["--port", str(port), "--backend-store-uri", store, "--artifacts-destination", str(artifacts)]

    def start(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1", *self._options],
            env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(lambda: fetch(f"{self.uri}/health"))

    def kill(self):
        if self._process and self._process.poll() is None:
            kill_with_children(self._process)


@pytest.fixture
def server(store, monkeypatch, tmp_path):
    server = Server(store, tmp_path / "served")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.kill()
