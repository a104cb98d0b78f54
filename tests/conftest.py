import os

import pytest
from hypothesis import HealthCheck, settings

from runner.cli import TELEMETRY_OFF

# Workers inherit these. One thread each, because the tests run side by side.
os.environ.update(TELEMETRY_OFF, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
for name in list(os.environ):
    if name.startswith(("RUNNER_", "MNCORE_", "MLFLOW_TRACKING", "MLFLOW_RUN", "MLFLOW_EXPERIMENT")):
        del os.environ[name]

settings.register_profile(
    "quick", derandomize=True, max_examples=4, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=40)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support", "tests.export.harness")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
