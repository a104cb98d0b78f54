"""The Graphcore adapter against the double of PopTorch."""

import json
import sys
from pathlib import Path

import pytest
import torch

from runner.errors import InvalidInput
from tests.plugins.networks import convnet
from tests.support import DOUBLES, colour_folders, custom, matches, passes, plan, run_job

CONVNET = custom("convnet")
TRAIN = (*CONVNET, "mode=train", "mode.steps=6")


@pytest.fixture(autouse=True)
def install(monkeypatch):
    def install(**variables):
        sys.modules.pop("poptorch", None)
        for name, value in {"LOG": "options.log", **variables}.items():
            monkeypatch.setenv(f"POPTORCH_DOUBLE_{name}", str(value))

    monkeypatch.syspath_prepend(DOUBLES)
    install()
    yield install
    sys.modules.pop("poptorch", None)


def compiled_with():
    return [json.loads(line) for line in Path("options.log").read_text().splitlines()]


@pytest.mark.parametrize("device", ["ipu", "ipu_model"])
def test_conformance(device):
    checks = matches(f"device={device}", "mode=conformance").checks
    not_run = {name for name, check in checks.items() if not check.passed}
    of_the_model = ["replicas", "executables"] if device == "ipu_model" else []
    assert not_run == {"resume", "randomness_switch", "dynamic_shapes", *of_the_model}


@pytest.mark.parametrize(
    "options",
    [
        "optimizer=adamw optimizer.warmup=0.5 optimizer.max_grad_norm=0.1",
        "mode.device_iterations=3 mode.global_batch_size=16 mode.compare_steps=4",
    ],
)
def test_training_on_one_ipu_gives_eagers_losses(install, options):
    install(IPUS=1)
    result = matches(*TRAIN, *options.split(), "device=ipu", "device.index=0")
    on_cpu = passes(*TRAIN, *options.split(), "device=cpu", "mode.device_iterations=1")
    assert result.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    assert [result.checks[name].passed for name in ("layers", "update")] == [True, True]
    assert "second program" in result.checks["parity"].notes[-1]
    assert {options["useIpuId"] for options in compiled_with()} == {0}


def test_replicas_accumulate_with_batchnorm_and_the_trained_weights_are_evaluated():
    data = ("data=images", f"data.path={colour_folders('colours')}", "batch_size=3", "mode.global_batch_size=12")
    result = matches(*CONVNET, *data, "device=ipu", "mode=train", "mode.replicas=2", "mode.epochs=20")
    assert result.metrics["top1_accuracy"] == 1
    assert (compiled_with()[0]["replicationFactor"], compiled_with()[0]["gradientAccumulation"]) == (2, 2)


@pytest.mark.parametrize("factory", ["with_dropout", "regression"])
def test_dropout_and_a_batch_with_a_number_in_it(factory):
    checks = matches(*custom(factory), "device=ipu_model", "mode=train").checks
    assert (checks["layers"].passed, checks["randomness"].passed) == (True, factory == "with_dropout" or None)


@pytest.mark.parametrize("weights", [True, False])
def test_a_file_is_compiled_without_an_ipu_and_runs_on_one(install, weights):
    install(IPUS=0)
    assert "finds no IPU" in run_job(*TRAIN, "device=ipu").message
    options = ("mode=compile", "mode.target=train", f"mode.export_weights={weights}", "device.ipu_version=21")
    executable = f"executable={passes(*CONVNET, 'device=ipu', *options).executable}"
    assert [options["offline"] for options in compiled_with()] == [21]
    install(IPUS=2)
    expected = passes(*TRAIN, "device=cpu").losses
    assert matches(executable, *CONVNET[:2], "mode.steps=6", "device.index=1").losses == pytest.approx(expected)
    if weights:
        assert passes(executable, "mode.steps=6").losses == pytest.approx(expected)
    assert len(compiled_with()) == 1
    install(VERSION="3.3.0")
    assert "compiled with poptorch 3.4.0, not 3.3.0" in run_job(executable, *CONVNET[:2]).message


def test_the_cache_spares_every_compile_and_the_vendors_profile_is_attached():
    matches(*TRAIN, "device=ipu")
    compiles = len(compiled_with())
    assert (matches(*TRAIN, "device=ipu", "optimizer.lr=0.02").cache_hit, len(compiled_with())) == (True, compiles)
    assert (matches(*CONVNET, "device=ipu", "profile=true").folder / "profile/popvision/profile.pop").exists()


def test_integer_buffers_are_constants_of_the_program():
    def hits(count):
        weights = convnet().state_dict() | {"block.1.num_batches_tracked": torch.tensor(count)}
        torch.save(weights, "weights.pt")
        result = matches(*TRAIN, "device=ipu", "model.checkpoint=weights.pt", "mode.layers=false")
        assert "block.1.num_batches_tracked" in result.checks["parity"].notes[0]
        return result.cache_hit

    assert [hits(count) for count in (0, 0, 5)] == [False, True, False]


def test_replicas_come_in_powers_of_two(install):
    install(IPUS=4)
    result = run_job(*TRAIN, "device=ipu", "mode.replicas=3")
    assert result.exit_code == 2
    assert "powers of two" in result.message


def test_options_reach_the_sdk():
    matches(*CONVNET, "device=ipu", "device.options.Precision.enableStochasticRounding=true")
    assert compiled_with()[0]["enableStochasticRounding"] is True
    assert "no such setting" in run_job(*CONVNET, "device=ipu", "device.options.useIpuid=1").message


@pytest.mark.parametrize("override", ["mode.replicas=2", "model.fp8=true", "device.threads=2", "mode.resume=FOLDER"])
def test_what_the_simulator_lacks_is_refused_before_compiling(override):
    folder = passes(*TRAIN, "device=cpu", "mode.steps=2").folder
    result = run_job(*TRAIN, "device=ipu_model", override.replace("FOLDER", str(folder)))
    assert (result.exit_code, Path("options.log").exists()) == (2, False)
    assert f"does not support {override.partition('=')[0]}" in result.message


@pytest.mark.parametrize("override", ["mode.steps=7", "mode.checkpoint_every=4", "optimizer.warmup=0.1"])
def test_device_iterations_must_fit_the_run(override):
    with pytest.raises(InvalidInput, match=override.partition("=")[0]):
        plan("mode=train", "mode.device_iterations=3", override)


def test_the_install_check_wants_the_hardware(install):
    assert passes("device=ipu", "mode=check").versions["poptorch"] == "3.4.0"
    install(IPUS=0)
    assert run_job("device=ipu", "mode=check").exit_code == 3
