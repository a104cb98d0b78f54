"""When the surroundings fail, nothing that was computed is lost, and the message says what to do."""

import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from runner.errors import CannotWrite
from runner.storage.results import read_result as read_stored
from runner.storage.secrets import Secrets
from runner.supervisor.folder import save_result
from tests.processes import free_port, hanging_processes, wait_for
from tests.support import PLUGINS, ROOT, command, finish, passes, read_result, run_job, start
from tests.sweep.support import made_up

TRAIN = ("model=linear", "device=cpu", "mode=train", "optimizer.lr=1e-4")
UNTRACKED = ("tracking=false", "hydra.run.dir=out")


@pytest.mark.parametrize("whole_job", [False, True])
@pytest.mark.slow
def test_sigterm_leaves_a_checkpoint_that_resumes_exactly(whole_job):
    """A scheduler signals the command alone, or every process of the job."""
    process = start(*TRAIN, *UNTRACKED, "mode.steps=10000000")
    next(line for line in process.stderr if line.startswith("Training"))
    supervisor = psutil.Process(process.pid)
    spent = sum(supervisor.children()[0].cpu_times()[:2])
    wait_for(lambda: sum(supervisor.children()[0].cpu_times()[:2]) > spent + 0.1)
    for each in (*(supervisor.children() if whole_job else []), supervisor):
        each.send_signal(signal.SIGTERM)
    assert finish(process).returncode == 130
    result = read_result()
    taken = len(result["losses"])
    assert result["message"].endswith(f"to go on after step {taken}, add mode.resume={Path('out').absolute()}")
    job = (*TRAIN, f"mode.steps={taken + 3}")
    assert passes(*job, "mode.resume=out").losses == passes(*job).losses


def test_a_worker_killed_for_memory_keeps_what_it_had_found():
    process = start("--config-dir", str(PLUGINS), "device=faulty", "device.fault=hang", "model=linear", *UNTRACKED)
    os.kill(hanging_processes()[0], signal.SIGKILL)
    assert finish(process).returncode == 4
    result = read_result()
    assert "lower batch_size" in result["message"]
    assert result["provenance"]["weights"]["source"] == "random"


@pytest.mark.slow
def test_a_file_that_does_not_fit_on_the_disk_costs_no_loss_and_no_check():
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    arguments = [sys.executable, "-m", "runner", *TRAIN, *UNTRACKED]
    done = subprocess.run(arguments, preexec_fn=small_disk, env=env, capture_output=True, text=True)
    result = read_result()
    assert (done.returncode, len(result["losses"]), result["checks"]["repeatable"]["passed"]) == (4, 12, True)
    assert re.search(r"cannot write .*state.safetensors: File too large. Free some space", result["message"])
    assert not list(Path("out/checkpoint").iterdir())


def test_a_checkpoint_and_a_result_go_elsewhere_if_their_folder_is_full(monkeypatch, tmp_path):
    replace = Path.replace

    def full(partial, path):
        if "spare" not in str(path):
            raise OSError(28, os.strerror(28))
        return replace(partial, path)

    (tmp_path / "spare").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "spare"))
        patch.setattr(Path, "replace", full)
        stopped = run_job("model=custom", "model.factory=tests.plugins.tiny.classifier", *TRAIN[1:], "mode.steps=4")
        with pytest.raises(CannotWrite, match=r"No space left on device.*The result is in") as refusal:
            save_result(made_up(), Path("out"))
    assert read_stored(Path(str(refusal.value).split()[-1])).losses == made_up().losses
    resume = stopped.message.split()[-1]
    resumed = run_job("model=custom", "model.factory=tests.plugins.tiny.classifier", *TRAIN[1:], resume)
    assert (resumed.losses[:4], len(resumed.losses)) == (stopped.losses, 12)


def test_a_folder_that_cannot_be_written_is_named_before_any_work():
    Path("file").touch()
    done = command(*TRAIN, "hydra.run.dir=file/out")
    assert done.returncode == 4
    assert "Traceback" not in done.stderr
    assert re.search(r"file/out: .*set hydra.run.dir", done.stderr)


def test_weights_that_cannot_be_had_are_never_replaced_by_random_ones(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for model in (["model=resnet18"], ["model=bert_tiny", "model.pretrained=true"]):
        result = run_job(*model)
        assert result.exit_code == 2
        assert "model.checkpoint" in result.message
        assert result.evidence is None


@pytest.mark.slow
def test_a_sweep_that_no_server_heard_is_recorded_later_and_keeps_no_secret(mlflow):
    """The worker prints its secrets, and raises with one."""
    Path("leaky.py").write_text(
        "import os, sys, torch\n"
        "def make():\n"
        "    for stream in (sys.stdout, sys.stderr): print(os.environ['HF_TOKEN'], os.environ['PROXY'], file=stream)\n"
        "    if torch.initial_seed(): raise OSError('refused: ' + os.environ['HF_TOKEN'])\n"
        "    return torch.nn.Linear(4, 3)"
    )
    private = ("device.env.HF_TOKEN=first-secret", "device.env.PROXY=http://me:second-secret@localhost:1")
    job = (
        "-m",
        "model=custom",
        "model.factory=leaky.make",
        "model.input_shape=[4]",
        "device=cpu",
        "seed=0,1",
        *private,
    )
    down = {"MLFLOW_TRACKING_URI": f"http://me:third-secret@127.0.0.1:{free_port()}", "no_proxy": "127.0.0.1"}
    down["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    runs = [command(*job, "hydra.sweep.dir=out", **down), command("sync", "out", **down), command("sync", "out")]
    assert [done.returncode for done in runs] == [2, 4, 0]
    assert "python -m runner sync" in runs[0].stderr
    assert runs[2].stdout == "Recorded 2 jobs; MLflow had 0.\n"
    assert command("sync", ".").stdout == "Recorded 0 jobs; MLflow had 2.\n"

    results = [read_result(file.parent) for file in Path("out").glob("*/result.json")]
    recorded = [mlflow.get_run(result["mlflow_run_id"]) for result in results]
    assert {run.info.status for run in recorded} == {"FINISHED", "FAILED"}
    assert len({run.data.tags["mlflow.parentRunId"] for run in recorded}) == 1
    assert [result["warnings"] for result in results] == [[], []]
    files = [*Path("out").rglob("*"), *(f for run in recorded for f in Path(run.info.artifact_uri).rglob("*"))]
    texts = {str(file): file.read_text(errors="replace") for file in files if file.is_file()}
    texts |= {"mlflow": repr(recorded), "terminal": "".join(done.stdout + done.stderr for done in runs)}
    assert [name for name, text in texts.items() if "-secret" in text] == []
    assert any("*** http://me:***@localhost" in text for name, text in texts.items() if name.endswith("worker.log"))


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("postgresql://me:p%40ss@host/db", "postgresql://me:***@host/db"),
        ("https://tok3n@host/a@b", "https://***@host/a@b"),
        ("https://host/x?a=1&X-Amz-Signature=abc&b=2", "https://host/x?a=1&X-Amz-Signature=***&b=2"),
        ("saw hf_" + "a" * 34, "saw ***"),
        ("device.env.PIN_KEY=42 and 42 steps", "device.env.PIN_KEY='***' and 42 steps"),
        ("file:///a/b@c, localhost:9000, false", "file:///a/b@c, localhost:9000, false"),
    ],
)
def test_what_counts_as_a_secret(text, scrubbed):
    secrets = Secrets()
    secrets.learn({"device": {"env": {"PIN_KEY": 42, "TOKENIZERS_PARALLELISM": "false"}}})
    assert secrets.scrub(text) == scrubbed


def test_what_lies_under_a_secret_name_is_masked_too():
    config = {"device": {"options": {"credentials": {"user": "someone"}, "level": 2}}}
    assert Secrets().masked(config) == {"device": {"options": {"credentials": {"user": "***"}, "level": 2}}}


def test_an_executable_holds_no_secret():
    stored = passes("model=linear", "mode=compile", "device.options.api_token=first-secret", "device.options.level=2")
    assert b"first-secret" not in Path(stored.executable).read_bytes()
    assert passes(f"executable={stored.executable}").verdict == "passed"
