"""The real compilers through the conformance suite, and a compiler that hangs."""

import os
import re
import subprocess
import sys

import pytest

from tests.devices.test_torch_device import WAVES, backend
from tests.models.hf.support import tiny
from tests.support import ROOT, command, read_result, run_job


@pytest.mark.parametrize("device", ["device=iree", "device=openvino", "device=openvino device.precision=bf16"])
def test_it_conforms(device):
    result = run_job(*device.split(), "mode=conformance")
    if "has no bf16" in str(result.message):
        pytest.skip(result.message)
    assert (result.verdict, result.evidence) == ("passed", "matched"), result.message
    lacking = {name for name, check in result.checks.items() if not check.passed}
    assert lacking == {"replicas", "device_iterations", "dynamic_shapes"}


def test_a_compiler_that_hangs_is_located():
    command(*backend("hangs"), *WAVES, "timeout=20", "locate=true", "tracking=false", "hydra.run.dir=out")
    result = read_result()
    assert [result["verdict"], result["located"]["module"], result["located"]["operator"]] == ["timeout", "1", "tanh"]


@pytest.mark.parametrize("script", sorted((ROOT / "docs/faults").glob("*.py")), ids=lambda script: script.stem)
def test_the_listed_faults_are_still_there(script):
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venvs" / "liger-0.8.7")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    listed = re.findall(r"^\| `(\w+)`", script.with_name("README.md").read_text(), re.MULTILINE)
    assert lines
    assert [line for line in lines if "FAILS" not in line or line.partition(":")[0] not in listed] == []


@pytest.mark.parametrize("mode", ["infer", "train", "generate"])
@pytest.mark.parametrize("device", ["device=inductor", "device=openvino device.precision=bf16"])
def test_llama_matches(device, mode):
    """In generation some rows of the attention are all padding, which must not give NaN in 16 bits."""
    result = run_job(*tiny("llama"), *device.split(), f"mode={mode}", "mode.steps=3")
    if "has no bf16" in str(result.message):
        pytest.skip(result.message)
    assert (result.verdict, result.evidence) == ("passed", "matched"), result.message
