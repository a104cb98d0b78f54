"""After a failure on a graph device, the job says whether the device or our exporter is at fault."""

import pytest
import torch
from torch import nn

import runner
from runner.devices.graph import GraphDevice, plain
from runner.export.fx2onnx.rules.table import RULES, aten
from runner.storage.files import SCRATCH
from tests.support import custom, passes, run_job

INFER = (*custom("convnet"), "batch_size=2", "cache_dir=null")
TRAIN = (*INFER, "mode=train", "mode.steps=2")


def plant_rule(monkeypatch, operator):
    right = RULES[operator]
    monkeypatch.setitem(RULES, operator, lambda *arguments: right(*arguments) * 1.5)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(3, 4)


class SharingKernels(GraphDevice):
    shares_kernels_with_onnxruntime = True

    def open_graph(self, path):
        return plain.Unoptimized(path)


class Exact(GraphDevice):
    def open_graph(self, path):
        return plain.Evaluated(path)


@pytest.mark.parametrize(("job", "operator"), [(INFER, aten.relu), (TRAIN, aten.threshold_backward)])
def test_a_wrong_rule_is_the_exporters_fault(job, operator, monkeypatch):
    plant_rule(monkeypatch, operator)
    result = run_job(*job, "mode.layers=false")
    assert (result.verdict, result.stage, result.provenance["at_fault"]) == ("failed", "check", "exporter")
    assert result.message.endswith("The fault is in runner's exporter fx2onnx, not in the device")
    assert "Try mode.exporter=legacy" in result.provenance["at_fault_reason"]
    assert not list(result.folder.glob(f"{SCRATCH}*"))


@pytest.mark.parametrize(("job", "fault"), [(INFER, "forward"), (TRAIN, "backward")])
def test_a_wrong_device_is_at_fault(job, fault):
    result = run_job(*job, "mode.layers=false", "device=planted", "device.module=block.0", f"device.fault={fault}")
    assert (result.verdict, result.provenance["at_fault"]) == ("failed", "device")
    assert result.message.endswith("The device is at fault, not runner's exporter fx2onnx")


def test_a_wrong_kernel_of_onnx_runtime_is_not_blamed_on_the_exporter(monkeypatch):
    run = plain.Unoptimized.run
    monkeypatch.setattr(plain.Unoptimized, "run", lambda *given: {name: 1.5 * x for name, x in run(*given).items()})
    found = runner.check(*mlp(), device=SharingKernels, layers=False).provenance
    assert found.at_fault == "device"
    assert found.at_fault_reason.endswith(f"passes parity on {plain.Evaluated.NAME}")


def test_without_an_independent_runtime_nobody_is_blamed(monkeypatch):
    plant_rule(monkeypatch, aten.relu)
    monkeypatch.setattr(plain, "MOST_ELEMENTS", 0)
    checked = runner.check(*mlp(), device="onnxruntime", layers=False)
    assert checked.provenance.at_fault == "unknown"
    assert "the graph is too large for it" in str(checked)


def test_another_compiler_needs_only_onnx_runtime_to_be_cleared(monkeypatch):
    plant_rule(monkeypatch, aten.relu)
    found = runner.check(*mlp(), device=Exact).provenance
    assert found.at_fault == "exporter"
    assert plain.Evaluated.NAME not in found.at_fault_reason


def test_a_tolerance_below_rounding_is_not_the_exporters_fault():
    assert run_job(*INFER, "mode.tolerance=0", "mode.layers=false").provenance["at_fault"] != "exporter"


def test_a_wrong_graph_in_an_executable_is_not_the_devices_fault(monkeypatch):
    plant_rule(monkeypatch, aten.relu)
    result = run_job(*INFER, f"executable={passes(*INFER, 'mode=compile').executable}")
    assert result.message.endswith("The fault is in the executable's graph, not in the device")
