import csv
import json
from pathlib import Path

import pytest

import runner
from tests.plugins import tiny
from tests.support import passes, run_job

NESTED = ("model=custom", "model.factory=tests.plugins.tiny.nested", "profile=true")
MODULES = {"lstm": "block0/lstm", "log_softmax": "block0", "relu": "block1/relu", "sum": "loss"}
ONNX = {"lstm": "LSTM", "log_softmax": "LogSoftmax", "relu": "Relu", "sum": "ReduceSum"}
ATEN = {"lstm": "aten.mkldnn_rnn_layer", "log_softmax": "aten._log_softmax", "relu": "aten.relu", "sum": "aten.sum"}


def source_of(mark):
    lines = Path(tiny.__file__).read_text().splitlines()
    return f"{tiny.__file__}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {mark}'))}"


def assert_attributed(rows, operators):
    found = {(row["operator"], row["module"], row["phase"], row["source"]) for row in rows}
    for mark, module in MODULES.items():
        assert {row[1:] for row in found if row[0] == operators[mark] and row[2] == "forward"} == {
            (module, "forward", source_of(mark))
        }
        assert (module, "backward", source_of(mark)) in {row[1:] for row in found} or mark == "sum"
    assert ("block0/lstm", "update") in {row[1:3] for row in found}


@pytest.mark.parametrize(
    ("device", "operators"), [("device=onnxruntime", ONNX), ("mode.exporter=legacy", ONNX), ("device=cpu", ATEN)]
)
def test_each_operator_has_its_module_phase_line_and_time(device, operators):
    job = (*NESTED, device, "mode=train")
    result = passes(*job)
    assert_attributed(result.profile, operators)
    assert sum(row["share"] for row in result.profile) == pytest.approx(1)
    assert result.losses == passes(*job, "profile=false").losses
    with (result.folder / "profile/operators.csv").open() as table:
        assert [row["module"] for row in csv.DictReader(table)] == [row["module"] for row in result.profile]
    events = json.loads((result.folder / "profile/trace.json").read_text())["traceEvents"]
    lstm = [event for event in events if event["name"] == f"block0/lstm {operators['lstm']}"]
    assert [(event["ph"], event["args"]["source"]) for event in lstm] == [("X", source_of("lstm"))] * 3


def test_without_a_run_there_are_no_times_and_a_file_keeps_the_sources():
    result = passes(*NESTED, "mode=compile", "mode.target=train")
    assert_attributed(result.profile, ONNX)
    assert {row["ms"] for row in result.profile} == {None}
    assert [path.name for path in (result.folder / "profile").iterdir()] == ["operators.csv"]
    assert_attributed(passes(f"executable={result.executable}", "profile=true").profile, ONNX)


def test_the_api_profiles_without_training():
    model, sample = tiny.nested()
    made = runner.compile(model, sample, device="onnxruntime", optimizer=runner.Optimizer("sgd", 0.1), profile=True)
    assert_attributed(made.profile.rows, ONNX)
    assert made(sample)["loss"].item() == pytest.approx(model(**sample)["loss"].item(), rel=1e-5)


def test_fused_nodes_keep_their_module():
    rows = passes("model=timm", "model.name=test_resnet", "model.pretrained=false", "profile=true").profile
    assert {"layer1/0", "layer4/0"} <= {row["module"][:8] for row in rows if "Conv" in row["operator"]}
    assert [row for row in rows if not row["source"] and "Reorder" not in row["operator"]] == []


def test_a_device_without_a_profiler_says_so():
    assert "does not support profile" in run_job(*NESTED, "device=faulty").message
