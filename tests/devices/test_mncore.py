"""The MN-Core adapter against the double of its SDK, and the stand-in where there is none."""

import json
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.devices.mncore import sdk
from runner.protocol.job import LEGACY_EXPORTER_VARIABLE
from tests.models.hf.support import tiny
from tests.plugins.tiny import classifier
from tests.support import DOUBLES, TINY_RESNET, colour_folders, custom, matches, passes, plan, run_job

CONVNET = custom("convnet")


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(sdk, "ROOT", tmp_path / "pfcomp")
    monkeypatch.setattr(sdk, "DEVICE_NODES", tmp_path)
    monkeypatch.setenv("PATH", "")
    yield
    sys.modules.pop("mlsdk", None)


@pytest.fixture
def install(monkeypatch):
    def install(version="0.9", exporter="fx2onnx"):
        sdk.preset("O1").parent.mkdir(parents=True)
        sdk.preset("O1").write_text("{}")
        (sdk.ROOT / "VERSION").write_text(f"{version}\n")
        monkeypatch.setenv("MLSDK_DOUBLE_VERSION", version)
        monkeypatch.setenv(LEGACY_EXPORTER_VARIABLE, "1" if exporter == "legacy" else "0")
        monkeypatch.syspath_prepend(DOUBLES)

    return install


def compiled_with(result):
    return json.loads(next(result.folder.glob("compile/*/**/report.json")).read_text())


@pytest.mark.parametrize("version", ["early", "0.4", "0.6", "0.9"])
@pytest.mark.parametrize("exporter", ["fx2onnx", "legacy"])
def test_each_generation_and_exporter_infers_and_trains_like_eager(install, version, exporter):
    install(version, exporter)
    device = ("device=mncore2", "device.precision=fp32")
    assert compiled_with(matches(*CONVNET, *device))["legacy"] == (exporter == "legacy")
    train = (*CONVNET, "mode=train", "mode.steps=4", "optimizer.lr=0.02", "optimizer.weight_decay=0.1")
    result = matches(*train, *device)
    assert [result.checks[name].passed for name in ("layers", "update")] == [True, True]
    assert result.losses == pytest.approx(passes(*train, "device=cpu").losses, rel=1e-4)
    assert (result.device.executed_on, result.device.stand_in, result.versions["mlsdk"]) == ("mncore2", False, version)


@pytest.mark.parametrize(
    ("version", "exporter", "options"),
    [
        ("0.9", "fx2onnx", ["optimizer=adamw", "optimizer.warmup=0.5", "optimizer.max_grad_norm=0.1"]),
        ("early", "fx2onnx", ["optimizer=adamw"]),
        ("0.9", "legacy", ["optimizer.warmup=0.5"]),
    ],
)
@pytest.mark.slow
def test_adamw_schedules_and_clipping_reach_the_device(install, version, exporter, options):
    install(version, exporter)
    train = (*CONVNET, "mode=train", "mode.steps=6", *options)
    assert matches(*train, "device=pfvm").losses == pytest.approx(passes(*train, "device=cpu").losses, rel=1e-4)


@pytest.mark.parametrize(
    ("version", "override"),
    [("0.4", "mode.save_executable=true"), ("early", "profile=true")],
)
def test_what_the_legacy_exporter_lacks_is_refused_before_compiling(install, version, override):
    install(version, "legacy")
    result = run_job(*CONVNET, "device=mncore2", "mode=train", override)
    assert (result.verdict, result.evidence) == ("invalid", None)
    assert override.partition("=")[0] in result.message


@pytest.mark.parametrize(
    ("version", "exporter", "overrides"),
    [
        ("0.9", "fx2onnx", "mode.global_batch_size=24"),
        ("0.4", "legacy", "optimizer=adamw optimizer.warmup=0.5 optimizer.max_grad_norm=0.5 mode.global_batch_size=16"),
    ],
)
def test_the_host_makes_an_update_that_the_sdk_lacks(install, version, exporter, overrides):
    install(version, exporter)
    train = (*CONVNET, "mode=train", "mode.steps=4", "mode.layers=false", *overrides.split())
    result = matches(*train, "device=pfvm")
    assert result.provenance["update"] == "host"
    assert result.losses == pytest.approx(passes(*train, "device=cpu").losses, rel=1e-4)


@pytest.mark.parametrize("factory", ["muon", "adafactor", "two_groups"])
@pytest.mark.slow
def test_a_custom_optimizer_trains_on_the_boards_gradients(install, factory):
    install()
    own = ("optimizer=custom", f"optimizer.factory=tests.plugins.optimizers.{factory}", "optimizer.schedule=cosine")
    result = matches(*CONVNET, "device=mncore2", "mode=train", "mode.steps=4", "mode.global_batch_size=16", *own)
    assert (result.provenance["update"], result.checks["update"].passed) == ("host", True)


@pytest.mark.parametrize(
    ("device", "version", "exporter"),
    [
        ("mncore2", "0.9", "fx2onnx"),
        ("pfvm", "0.9", "fx2onnx"),
        ("pfvm", "0.9", "legacy"),
        ("mncore2_emu", "early", "fx2onnx"),
    ],
)
@pytest.mark.slow
def test_conformance(install, device, version, exporter):
    install(version, exporter)
    checks = matches(f"device={device}", "mode=conformance").checks
    assert checks["executables"].passed == (True if version == "0.9" else None)


@pytest.mark.parametrize(
    ("lacks", "warned"),
    [
        ("late_scheduler", None),
        ("integer_buffers", None),
        ("invalidating_others", None),
        ("sending_slots", "does not take the optimizer's state"),
        ("returning", "does not return to an earlier context"),
    ],
)
@pytest.mark.slow
def test_what_no_example_of_pfns_does_may_fail_without_the_board_being_blamed(install, monkeypatch, lacks, warned):
    install()
    monkeypatch.setenv("MLSDK_DOUBLE_LACKS", lacks)
    train = (*CONVNET, "mode=train", "mode.steps=4", "optimizer.warmup=0.5")
    result = matches(*train, "device=pfvm")
    assert [result.checks[name].passed for name in ("layers", "update")] == [True, True]
    assert result.losses == pytest.approx(passes(*train, "device=cpu").losses, rel=1e-4)
    assert {warned in warning for warning in result.warnings} == ({True} if warned else set())


def test_a_constant_rate_needs_no_scheduler(install, monkeypatch):
    install()
    import mlsdk

    monkeypatch.setattr(mlsdk.MNCoreLRScheduler, "step", None)
    model, batch = classifier()
    steps = [
        runner.compile(model, batch, device=name, optimizer={"name": "sgd", "lr": 0.3}) for name in ("pfvm", "cpu")
    ]
    ours, eager = ([float(step(batch)["loss"]) for _ in range(3)] for step in steps)
    assert ours == pytest.approx(eager, rel=1e-4)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        return {"y": x * self.calls.add_(1)}


def test_an_integer_buffer_is_set_even_if_it_cannot_be_read_back(install, monkeypatch):
    monkeypatch.setenv("MLSDK_DOUBLE_LACKS", "integer_buffers")
    install()
    batch = {"x": torch.ones(1)}
    with runner.compile(Counting(), batch, device="pfvm") as step:
        assert [step(batch)["y"].item() for _ in range(2)] == [1, 2]
        step.load_state_dict({"calls": torch.tensor(0)})
        assert step(batch)["y"].item() == 1


def test_further_keywords_reach_compile(install):
    install()
    result = matches(*CONVNET, "device=pfvm", "device.compile_keywords.export_kwargs.use_fx2onnx=true")
    assert compiled_with(result)["export_kwargs"] == {"use_fx2onnx": True}


@pytest.mark.slow
def test_the_cache_is_keyed_on_the_weights_and_a_file_goes_on_with_adamw_and_a_trace(install):
    install()
    job = (*CONVNET, "device=pfvm", "mode=train", "optimizer=adamw")
    first = matches(*job, "mode.steps=3", "mode.save_executable=true")
    whole, other_weights = matches(*job, "mode.steps=6"), matches(*job, "seed=1")
    assert [each.cache_hit for each in (first, whole, other_weights)] == [False, True, False]
    second = passes(f"executable={first.executable}", "mode.steps=3", "profile=true")
    assert first.losses + second.losses == whole.losses
    assert (second.folder / "profile/mlsdk.pb").read_text() == "3 calls"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_sdk_gets_a_file_of_options_as_plain_utf8(install, encoding):
    install()
    Path("mine.json").write_text('{"level": 2} \r\n', encoding)
    given = compiled_with(matches("model=linear", "device=pfvm", "device.option_json=mine.json"))["options"]
    assert json.loads(Path(given["option_json"]).read_text("utf-8")) == {"level": 2}


@pytest.mark.slow
def test_bert_trains_with_its_explicit_ids(install):
    install()
    matches("experiment=bert_pretrain", "model.sequence_length=24", "batch_size=2", "mode.steps=3", "device=pfvm")


def test_the_install_check_never_takes_the_stand_in(install):
    assert run_job("device=mncore2", "mode=check").exit_code == 3
    install()
    result = passes("device=mncore2", "experiment=install_check")
    assert (result.evidence, result.versions["mlsdk"], result.losses) == ("compiled", "0.9", [])


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.slow
def test_mixed_half_is_judged_by_measured_noise(install, mode):
    install()
    result = matches(*TINY_RESNET, "device=mncore2_emu", f"mode={mode}", "mode.steps=2")
    assert result.provenance["arithmetic"] == "mncore_half"
    assert result.checks["parity"].value > 1e-4


@pytest.mark.parametrize("factory", ["with_dropout", "regression"])
def test_dropout_view_buffers_and_an_output_named_like_an_input(install, factory):
    install()
    matches(*custom(factory), "device=pfvm", "mode=train")


def test_a_checkpoint_goes_to_the_device_and_comes_back_unless_the_exporter_hides_the_optimizer(install, monkeypatch):
    install()
    job = ("model=linear", "mode=train", "optimizer=adamw", "optimizer.lr=1e-4")
    result = passes(*job, "device=cpu", "mode.steps=4")
    for device, steps in (("pfvm", 8), ("cpu", 12)):
        result = passes(*job, f"device={device}", f"mode.steps={steps}", f"mode.resume={result.folder}")
    assert result.losses == pytest.approx(passes(*job, "device=cpu").losses, rel=1e-4)

    monkeypatch.setenv(LEGACY_EXPORTER_VARIABLE, "1")
    monkeypatch.delitem(sys.modules, "mlsdk")
    resume = f"mode.resume={passes(*job[:2], 'device=cpu').folder}"
    assert "does not support mode.resume" in run_job(*job[:2], "device=pfvm", "mode.steps=20", resume).message


def test_trained_weights_come_back_for_saving_and_evaluation(install):
    install()
    colour_folders("colours/train")
    colour_folders("colours/val", seed=1)
    data = ("data=images", "data.path=colours", "batch_size=5")
    result = matches(*CONVNET, *data, "device=mncore2", "mode=train", "mode.epochs=8", "mode.min_accuracy=0.99")
    matches(*CONVNET, *data, f"model.checkpoint={result.folder}/weights.safetensors", "mode.min_accuracy=0.99")


@pytest.mark.parametrize(
    ("overrides", "address"),
    [
        (["device=mncore2"], "mncore2:auto"),
        (["device=mncore2", "device.index=1"], "mncore2:1"),
        (["device=mncore2_emu"], "emu2"),
        (["device=pfvm"], "pfvm:cpu"),
    ],
)
def test_addresses(install, overrides, address):
    install()
    assert compiled_with(matches(*CONVNET, *overrides))["device"] == address


def test_options_reach_the_compiler(install):
    install()
    options = ("device.option_json=O1", "device.options.scheduler=auto_recompute_sa", "device.options.envs.CODEGEN_X=a")
    report = compiled_with(matches(*CONVNET, "device=mncore2", *options, "device.num_compiler_threads=3"))
    expected = {"float_dtype": "mixed", "scheduler": "auto_recompute_sa", "envs": {"CODEGEN_X": "a"}}
    assert (report["options"], report["threads"]) == ({**expected, "option_json": str(sdk.preset("O1"))}, 3)


def test_a_bad_option_file_is_named(install):
    install()
    Path("options.json").write_text("{")
    result = run_job(*CONVNET, "device=mncore2", "device.option_json=options.json")
    assert result.verdict == "invalid"
    assert "options.json" in result.message


def test_the_exporter_sets_the_sdks_variable_and_the_reverse(monkeypatch):
    assert plan("mode.exporter=legacy").launch.env[LEGACY_EXPORTER_VARIABLE] == "1"
    monkeypatch.setenv(LEGACY_EXPORTER_VARIABLE, "1")
    assert plan().job.settings.exporter == "legacy"
    assert plan("mode.exporter=fx2onnx").launch.env[LEGACY_EXPORTER_VARIABLE] is None


def test_the_double_enforces_the_sdks_rules(install):
    install()
    import mlsdk

    layer, batch = torch.nn.BatchNorm1d(2), {"x": torch.randn(4, 2) + 5}
    context = mlsdk.Context(mlsdk.MNDevice("pfvm:cpu"))
    mlsdk.Context.switch_context(context)
    mlsdk.set_tensor_name_in_module(layer, "layer")
    for parameter in layer.parameters():
        context.register_param(parameter)
    with pytest.raises(mlsdk.MisuseError, match="register every tensor before compiling"):
        context.compile(lambda inputs: {"y": layer(inputs["x"])}, batch, Path("early"), options={})

    layer.reset_running_stats()
    for buffer in layer.buffers():
        context.register_buffer(buffer)
    program = context.compile(lambda inputs: {"y": layer(inputs["x"])}, batch, Path("whole"), options={})
    program(batch)
    assert not layer.running_mean.any()
    context.synchronize()
    assert layer.running_mean.all()
    with pytest.raises(mlsdk.MisuseError, match="static"):
        program({"x": torch.randn(3, 2)})


def test_without_a_trace_of_the_sdk_a_labelled_stand_in_runs():
    result = matches(*CONVNET, "device=mncore2", "device.index=1", "device.option_json=O2", "device.options.a=b")
    assert vars(result.device) == {"requested": "mncore2", "executed_on": "onnxruntime", "stand_in": True}
    assert result.warnings[0].startswith("STAND-IN")
    assert "device.index=1, device.option_json=O2, device.options.a=b" in result.warnings[0]


def test_an_unrelated_package_named_mlsdk_is_no_trace(monkeypatch, tmp_path):
    Path("mlsdk.py").write_text("Client = Session = object")
    monkeypatch.syspath_prepend(tmp_path)
    assert passes(*CONVNET, "device=mncore2").device.stand_in


def assert_unavailable(*overrides, because):
    result = run_job(*CONVNET, *overrides)
    assert (result.verdict, result.exit_code, result.device.stand_in) == ("unavailable", 3, False)
    assert because in result.message


@pytest.mark.parametrize(
    "override",
    ["device=mncore2_emu", "device=pfvm", "device.stand_in=null", "device.python=python3", "device.activate=sdk.sh"],
)
def test_no_stand_in_for_other_devices_or_a_configured_environment(override):
    assert_unavailable("device=mncore2", override, because="no MLSDK")


@pytest.mark.parametrize(
    ("trace", "content", "because"),
    [
        ("pfcomp/VERSION", "0.9", "not activated"),
        ("mnc2p28s0", "", "has an MN-Core board"),
        ("mlsdk.py", "raise OSError('undefined symbol: at::wrong_torch')", "undefined symbol"),
    ],
)
def test_an_unusable_sdk_or_board_is_never_a_stand_in(monkeypatch, tmp_path, trace, content, because):
    Path(trace).parent.mkdir(exist_ok=True)
    Path(trace).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    assert_unavailable("device=mncore2", because=because)


def test_a_board_that_does_not_open_is_unavailable(install):
    install()
    assert_unavailable("device=mncore2", "device.index=7", because="mncore2:7")


@pytest.mark.parametrize("mode", ["infer", "generate"])
def test_a_language_model_is_traced_and_needs_no_integer_state(install, monkeypatch, mode):
    monkeypatch.setenv("MLSDK_DOUBLE_LACKS", "integer_buffers")
    install()
    matches(*tiny("llama"), "device=mncore2", f"mode={mode}", "mode.steps=3", "mode.layers=false")
