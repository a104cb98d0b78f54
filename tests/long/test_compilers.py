"""The real compilers through the conformance suite, and a compiler that hangs."""

import pytest

from tests.support import command, read_result, run_job
from tests.test_torch_device import WAVES, backend


@pytest.mark.parametrize("device", ["device=iree", "device=openvino", "device=openvino device.precision=bf16"])
def test_it_conforms(device):
    result = run_job(*device.split(), "mode=conformance")
    if "has no bfloat16" in str(result.message):
        pytest.skip(result.message)
    assert (result.verdict, result.evidence) == ("passed", "matched"), result.message
    assert {name for name, check in result.checks.items() if not check.passed} == {"replicas", "device_iterations"}


def test_a_compiler_that_hangs_is_located():
    command(*backend("hangs"), *WAVES, "timeout=20", "locate=true", "tracking=false", "hydra.run.dir=out")
    result = read_result()
    assert [result["verdict"], result["located"]["module"], result["located"]["operator"]] == ["timeout", "1", "tanh"]
