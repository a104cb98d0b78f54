import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from runner.host import telemetry

# Workers inherit these. One thread each, because the tests run side by side.
os.environ.update(telemetry.VARIABLES, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
for name in list(os.environ):
    if name.startswith(("RUNNER_", "MNCORE_", "MNIST_", "MLFLOW_TRACKING", "MLFLOW_RUN", "MLFLOW_EXPERIMENT")):
        del os.environ[name]
os.environ["RUNNER_CACHE_DIR"] = "cache"  # in the working directory of each test, never the user's

settings.register_profile(
    "quick", derandomize=True, max_examples=4, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=40)
# Shrinking a failure takes minutes, since each try is an export.
settings.register_profile("quick", settings.get_profile("quick"), phases=[Phase.generate])
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support", "tests.processes", "tests.export.harness")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch and timm


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One for all tests, because creating its tables is slow."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def mlflow(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    from mlflow import MlflowClient  # after its telemetry is off

    return MlflowClient(store)
