"""Workers under a real Python 3.8 with torch 2.0.1, in the environment that `make test-oldest` builds."""

import pytest

from tests.support import DOUBLES, ROOT, command, passing_checks, read_result

OLDEST = (f"device.python={ROOT}/.venvs/oldest/bin/python", f"device.env.PYTHONPATH={DOUBLES}", "hydra.run.dir=out")
pytestmark = pytest.mark.usefixtures("mlflow")


def passes(*overrides):
    done = command(*OLDEST, *overrides)
    assert done.returncode == 0, done.stdout
    result = read_result()
    assert (result["versions"]["python"][:4], result["versions"]["torch"][:5]) == ("3.8.", "2.0.1")
    return result


@pytest.mark.parametrize("device", ["cpu", "ipu", "ipu_model"])
def test_conformance(device):
    assert passing_checks(passes(f"device={device}", "mode=conformance")) >= {"inference", "sgd", "adamw", "warmup"}


@pytest.mark.parametrize(
    "model", ["model=timm model.name=resnet10t model.pretrained=false", "model=bert_tiny model.sequence_length=32"]
)
def test_a_model_trains_with_parity_on_the_double_of_poptorch(model):
    job = ("device=ipu", *model.split(), "mode=train", "mode.steps=4", "batch_size=2", "mode.compare_steps=2")
    assert passing_checks(passes(*job)) >= {"parity", "layers", "update"}


def test_an_executable_goes_through_a_file_and_a_new_process():
    result = passes("device=ipu", "experiment=export_reload", "optimizer.momentum=0", "profile=true")
    assert result["checks"]["reload"]["passed"]
