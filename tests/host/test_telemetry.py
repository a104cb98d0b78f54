"""No library is imported before its telemetry is off: not by the Python API, and not by a reproducer."""

import os
import subprocess
import sys

import pytest

from runner.api.devices import find_device
from runner.host import telemetry
from runner.locate import standalone
from tests.support import ROOT

# Stops at the first of the libraries, so that none is imported even if the test fails.
WATCH = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "onnxruntime", "openvino"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), sys.modules.get("openvino_telemetry", "free"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
"""


def switches_at_first_import(code, **chosen):
    env = {name: value for name, value in os.environ.items() if name not in telemetry.VARIABLES} | chosen
    done = subprocess.run([sys.executable, "-c", WATCH + code], capture_output=True, text=True, cwd=ROOT, env=env)
    return done.stdout.split()


@pytest.mark.parametrize("code", ["from runner import check", "import runner.devices.onnxruntime"])
def test_importing_the_package_turns_it_off_unless_the_user_has_chosen(code):
    assert switches_at_first_import(code) == ["1", "None"]
    assert switches_at_first_import(code, ORT_DISABLE_TELEMETRY="0") == ["0", "None"]


def test_each_reproducer_turns_it_off():
    scripts = {name: find_device(name, {})[1].script({}) for name in ("onnxruntime", "openvino")}
    assert switches_at_first_import(scripts["onnxruntime"])[0] == "1"
    assert switches_at_first_import(scripts["openvino"])[1] == "None"
    assert switches_at_first_import(standalone.torch_set_up(find_device("cpu", {})[1], {})) == ["1", "None"]
