"""The conformance suite on the devices that need no SDK, that it can fail, and what is said of absent SDKs."""

import re
import sys
from pathlib import Path

import pytest

from tests.support import DOUBLES, PLUGINS, command, matches, run_job


@pytest.mark.parametrize(
    ("device", "lacks"),
    [
        ("device=cpu", "randomness_switch replicas device_iterations executables"),
        ("device=onnxruntime", "replicas device_iterations dynamic_shapes"),
        ("mode.exporter=legacy", "replicas device_iterations dynamic_shapes"),
    ],
)
def test_built_in_devices_conform(device, lacks):
    checks = matches(device, "mode=conformance").checks
    assert {name for name, check in checks.items() if not check.passed} == set(lacks.split())


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ("device.fault=momentum_dropped", "sgd"),
        ("device.fault=swapped", "inference"),
        ("device.fault=rate device.factor=1.01", "sgd"),
        ("device.fault=held device.tensor=running_var", "sgd"),
        ("device.readable=weights", "resume"),
    ],
)
def test_a_wrong_device_fails(fault, failing):
    result = run_job("device=faulty", *fault.split(), "mode=conformance")
    assert (result.exit_code, result.checks[failing].passed) == (1, False)


@pytest.mark.parametrize(
    ("device", "advice"), [("cerebras_cpu", "RUNNER_CEREBRAS_PYTHON"), ("ipu_model", "RUNNER_IPU_ACTIVATE")]
)
def test_a_missing_sdk_exits_3_with_what_to_install(device, advice):
    result = run_job(f"device={device}", "mode=check")
    assert result.exit_code == 3
    assert advice in result.message


@pytest.mark.parametrize(
    "override",
    [
        "mgmt_address=localhost;touch x:9000",
        "mgmt_address=$(touch x).localhost:9000",
        "mgmt_address=-f:9000",
        "mgmt_address=localhost",
        "mgmt_address=localhost:70000",
        "mgmt_namespace=a b",
    ],
)
def test_an_address_is_validated_before_the_sdk_is_even_imported(override):
    result = run_job("device=cerebras", "device.mgmt_address=localhost:1", f"device.{override}", "mode=check")
    assert result.exit_code == 2
    assert override.partition("=")[0] in result.message


@pytest.mark.slow
def test_the_devices_command_says_what_is_usable_and_why_not():
    Path("sdk.sh").write_text(f'export PYTHONPATH="{DOUBLES}"')
    variables = {
        "RUNNER_IPU_ACTIVATE": "sdk.sh",
        "RUNNER_IPU_PYTHON": sys.executable,
        "RUNNER_CEREBRAS_PYTHON": "absent",
    }
    names = ("faulty", "ipu", "mncore2", "cerebras_cpu")
    done = command("devices", "--config-dir", str(PLUGINS), *names, COLUMNS="400", **variables)
    rows = {line.split()[0]: re.split(r"\s{2,}", line.strip())[1:] for line in done.stdout.splitlines()[2:]}
    assert (done.returncode, [rows[name][0] for name in names]) == (0, ["yes", "yes", "no", "no"])
    assert "poptorch 3.4.0" in rows["ipu"][1]
    assert "device_iterations" in rows["ipu"][2]
    assert "no MLSDK" in rows["mncore2"][1]
    assert "executables" in rows["mncore2"][2]
    assert "cannot start the worker with absent" in rows["cerebras_cpu"][1]
