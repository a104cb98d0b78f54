"""The config, and the mistakes that are answered before any heavy import."""

import re
from pathlib import Path

import pytest

from runner import __version__
from runner.config import command_line
from runner.errors import InvalidInput
from runner.protocol.job import ADDED_DEFAULTS, DeviceSettings, Job, Mode, Plugin
from runner.protocol.result import settings_of
from tests.support import ROOT, command, plan, read_result
from tests.sweep.support import results

NEEDS = {
    "optimizer=custom": "optimizer.factory=a.b",
    "model=timm": "model.name=x",
    "model=custom": "model.factory=a.b",
    "data=images": "data.path=.",
}
NEEDS |= {"data=bert_records": "data.path=.", "model=hf": "model.name=x"}
OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted((ROOT / "conf").glob("*/*.yaml"))]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_composes(option):
    group, _, name = option.partition("=")
    chosen = plan(option, *NEEDS.get(option, "").split()).resolved["choice"]
    assert chosen["model"] != "resnet18" if group == "experiment" else chosen[group] == name


def test_presets():
    jobs = [plan(f"experiment=timm_{name}", "model.name=x").job for name in ("infer", "train", "train_legacy")]
    expected = [("infer", "fx2onnx"), ("train", "fx2onnx"), ("train", "legacy")]
    assert [(job.mode.name, job.mode.exporter) for job in jobs] == expected


def test_data_follows_the_model_unless_it_is_named():
    assert [plan(*o).job.data.name for o in ([], ["model=linear"], ["model=linear", "data=samples"])] == [
        "samples",
        "synthetic",
        "samples",
    ]


def test_a_vendors_interpreter_applies_to_its_devices_alone(monkeypatch):
    monkeypatch.setenv("RUNNER_MNCORE_PYTHON", "/sdk/python")
    assert [plan(f"device={name}").launch.python for name in ("pfvm", "cpu")] == ["/sdk/python", None]


@pytest.mark.parametrize("name", ["~/x", "写真", "a b", "a,b", "it's [1]", "[1]", "f(x)", "a=b", "2024"])
def test_paths_need_no_quotes(monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = Path(name).expanduser().absolute()
    folder.mkdir()
    assert plan("data=images", f"data.path={name}").job.data.options["path"] == str(folder)


@pytest.mark.parametrize("text", ["3.10", "1e3", "1_000", "+5", "Once upon ", '"a" or "b"'])
def test_text_stays_as_typed(text):
    made = plan("data=text", f"data.text={text}", f"device.env.A={text}", f"tags.a={text}")
    assert [made.job.data.options["text"], made.launch.env["A"], made.resolved["tags"]["a"]] == [text] * 3


def test_a_sweep_quotes_only_the_text_that_would_change_and_so_keeps_its_folders():
    typed = ["data.text=3.10,3.1", "device.env.A=1,true", "model.name=1.10", "optimizer.lr=1e-3", "+model.args.dir=1e3"]
    spelled = ["data.text='3.10',3.1", "++device.env.A=1,true", "model.name='1.10'", *typed[3:]]
    assert command_line.parse(["-m", *typed]).overrides[:5] == spelled


@pytest.mark.parametrize("text", ["Fix ${VAR}", "${oc.env:HOME}", r"a \${b} ${"])
def test_a_tag_is_never_an_interpolation(text):
    assert plan(f"tags.message={text}").resolved["tags"] == {"message": text}


def test_other_text_is_told_how_to_escape():
    for text, advice in (("Fix ${VAR}", r"write \${...}"), ("true", "in quotes")):
        with pytest.raises(InvalidInput, match=re.escape(advice)):
            plan("data=text", f"data.text={text}")
    assert plan("data=text", r"data.text=Fix \${VAR}").job.data.options["text"] == "Fix ${VAR}"


def test_a_key_may_have_a_dash():
    made = plan("device=iree", "device.options.iree-opt-level=O3", "tags.build-id=7")
    assert (made.job.settings.options, made.resolved["tags"]) == ({"iree-opt-level": "O3"}, {"build-id": "7"})


@pytest.mark.parametrize(("typed", "expected"), [("cuda", "cuda"), ("cuda:1", "cuda:1"), ("null", "cpu")])
def test_the_references_device_reaches_the_worker(typed, expected):
    job = plan(f"reference.device={typed}").job
    assert Job.from_json(job.to_json()).reference_device == expected


@pytest.mark.parametrize(("typed", "expected"), [("true", True), ("false", False), ("null", True)])
def test_a_boolean_has_two_values_and_null_is_its_default(typed, expected):
    assert plan(f"mode.layers={typed}", "rerun=null").job.mode.layers is expected


def test_the_defaults_that_folder_names_leave_out_are_those_of_the_config():
    assert ADDED_DEFAULTS.items() <= settings_of(plan().resolved).items()


def test_a_job_needs_only_its_device_mode_and_folder():
    job = Job(Plugin("cpu", "a.B"), DeviceSettings(), Mode("infer"), "out")
    assert Job.from_json(job.to_json()) == job
    assert job.reference_device == plan().job.reference_device == "cpu"


def test_open_ended_keys_need_no_plus():
    made = plan("device.env.A=1", "device.env.B=x,y", "device.options={level:2}", "device.options.deep.er=true")
    assert (made.launch.env["A"], made.launch.env["B"]) == ("1", "x,y")
    assert made.job.settings.options == {"level": 2, "deep": {"er": True}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("batch_size=0", "batch_size=0: it should be greater than 0"),
        ("mode.steps=many", "mode.steps=many: it should be a valid integer"),
        ("batch_size=1000000000000", "the limit is 16,777,216"),
        ("mode.steps=100000000000000000000", "the limit is 1,000,000,000,000"),
        ("device.threads=100000000000", "the limit is 4,096"),
        ("batch_size=true", "batch_size=true: it should be a number"),
        ("optimizer.lr=false", "optimizer.lr=false: it should be a number"),
        ("tracking=maybe", "tracking=maybe"),
        ("reference.device=1", "reference.device: 1 is no torch device"),
        ("reference.device=cuda:x", "such as cpu, cuda or cuda:1"),
        ("mode.steps=0", "mode.steps=0: it should be greater than 0"),
        ("mode.exporter=dynamo", "'fx2onnx' or 'legacy'"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("optimizer.lr=inf", "optimizer.lr=inf"),
        ("+mode.stepz=1", "Did you mean mode.steps"),
        ("+sead=1", "Did you mean seed"),
        ("model=timm", "model.name needs a value"),
        ("model=linear model.input_shape=3", "model.input_shape=3: it should be a valid list"),
        ("model.checkpoint=absent.pt", "absent.pt does not exist"),
        ("device.stand_in=cpuu", "Did you mean cpu"),
        ("mode=train mode.epochs=2 mode.repeat_batch=true", "mode.epochs"),
    ],
)
def test_bad_values_are_named(overrides, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        plan(*overrides.split())


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("--help", 0, "mncore2_emu"),
        ("--version", 0, f"runner {__version__}"),
        ("device=mncor2", 2, "there is no device 'mncor2'. Did you mean mncore2"),
        ("model=resnet81", 2, "Did you mean resnet18"),
        ("mode=train optimizer.lrr=1", 2, "Did you mean optimizer.lr"),
        ("device=0", 2, "there is no device '0'"),
        ("seed =2", 2, "'=2' has no key"),
        ("devise=cpu", 2, "Did you mean device"),
        ("-m device=mncore2,cpu device.option_json=O1", 2, "Not every device of this sweep has it"),
        ("device=cpu,onnxruntime", 2, "--multirun"),
        ("-m device=cpu,cpuu", 2, "Did you mean cpu"),
        ("-m seed=0,1 hydra/launcher=joblib hydra.launcher.njobs=2", 2, "Did you mean hydra.launcher.n_jobs"),
        ("-m device=glob(nothing*)", 2, "this sweep has no jobs"),
        ("-m seed=0,1 known_failures=absent.yaml", 2, "cannot read absent.yaml"),
        ("model=timm model.name=resnet*", 2, "add -m"),
        ("-m seed=0,1 hydra/launcher=joblib hydra.launcher.n_jobs=0", 2, "would run nothing"),
        ("report absent", 2, "is not a folder"),
        ("iu", 2, "neither a command"),
        ("seed=-1", 2, "seed=-1"),
        ("data=text data.text=${VAR}", 2, "To keep it as text"),
        ("data=text data.text=${", 2, "To keep it as text"),
        ("ui", 2, "there are no runs"),
    ],
)
@pytest.mark.slow
def test_help_and_mistakes_import_neither_torch_nor_mlflow(arguments, exit_code, message):
    done = command(*arguments.split(), python_flags=["-X", "importtime"])
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "hydra" in imported
    assert not imported & {"torch", "mlflow"}
    assert done.returncode == exit_code
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_an_experiment_without_its_header_is_not_silently_ignored():
    Path("plugins/experiment").mkdir(parents=True)
    Path("plugins/experiment/mine.yaml").write_text("---\n# @package _global_\nbatch_size: 3\n")
    with pytest.raises(InvalidInput, match="as its first line"):
        plan("experiment=mine")


def test_a_config_that_composes_but_is_invalid_leaves_a_result():
    command("batch_size=0", "hydra.run.dir=out")
    result = read_result()
    assert (result["verdict"], result["stage"], result["mlflow_run_id"]) == ("invalid", "setup", None)


@pytest.mark.slow
def test_a_users_config_folder_works_as_in_any_hydra_program():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/config.yaml").write_text("of: another program")
    Path("mine/experiment/rates.yaml").write_text(
        "# @package _global_\nunused: 1\nbase: 3\nbatch_size: ${base}\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '0,1'}}}"
    )
    job = ("experiment=rates", "model=linear", "device=cpu", "~unused", "tracking=0", "hydra.sweep.dir=out")
    done = command("--config-dir", "mine", *job)
    assert done.stdout.endswith("2 jobs: 2 passed.\n"), done.stderr
    assert [result["config"]["batch_size"] for result in results("seed").values()] == [3, 3]
    assert not Path("mlflow.db").exists()


def test_a_syntax_error_in_a_users_yaml_names_the_file_and_exits_2():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/fenced.yaml").write_text("```yaml\nseed: 1\n```")
    done = command("--config-dir", "mine", "experiment=fenced")
    assert (done.returncode, 'fenced.yaml", line 1' in done.stderr) == (2, True), done.stderr
