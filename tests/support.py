"""Running a job: in this process, which is quick, or through the command line, as a user does."""

import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import hydra
import numpy as np
from omegaconf import open_dict
from PIL import Image

from runner.config import command_line, executable_keys
from runner.config.plan import make_plan
from runner.modes import turns
from runner.protocol import events
from runner.protocol.result import Placement, Result
from runner.worker.main import run_to_verdict

# No test depends on a speed.
REAL_TIMING = {name: getattr(turns, name) for name in ("MOST_ROUNDS", "PAUSE_S", "SHORTEST_TURN_S")}
turns.MOST_ROUNDS, turns.PAUSE_S, turns.SHORTEST_TURN_S = turns.FEWEST_ROUNDS, 0.0, 0.0

ROOT = Path(__file__).parent.parent
PLUGINS = ROOT / "tests" / "plugins"
DOUBLES = ROOT / "tests" / "doubles"
TINY_RESNET = ("model=timm", "model.name=test_resnet", "model.pretrained=false", "batch_size=4")
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def custom(factory, shape="[3,8,8]"):
    return "model=custom", f"model.factory=tests.plugins.networks.{factory}", f"model.input_shape={shape}"


def plan(*overrides):
    spelled = command_line.parse(list(overrides)).overrides
    with hydra.initialize_config_module("runner.conf", version_base="1.3"):
        folders = [f"file://{folder}" for folder in (PLUGINS, Path("plugins").absolute()) if folder.exists()]
        config = hydra.compose("config", [*spelled, f"hydra.searchpath={folders}"], return_hydra_config=True)
        with open_dict(config):
            run = config.pop("hydra")
        run.runtime.output_dir = tempfile.mkdtemp(dir=Path.cwd())
        return make_plan(*executable_keys.adopt(config, run))


def run_job(*overrides):
    """The worker's result, with the job's output folder as `folder`."""
    job = plan(*overrides).job
    result = Result(Placement(job.device.name), job.model.name if job.model else "", job.mode.name)
    run_to_verdict(job, events.Reporter(lambda event: events.decode(*json.loads(events.encode(event))).apply(result)))
    result.folder = Path(job.folder)
    return result


def passes(*overrides):
    result = run_job(*overrides)
    assert (result.verdict, result.message) == ("passed", None)
    return result


def matches(*overrides):
    result = passes(*overrides)
    assert result.evidence == "matched", result.checks["parity"]
    return result


def failure(check, *overrides):
    """The check, which must have failed the job."""
    result = run_job(*overrides)
    assert (result.verdict, result.stage, result.exit_code) == ("failed", "check", 1), (result.message, result.checks)
    assert result.checks[check].passed is False, result.checks[check]
    return result.checks[check]


def start(*arguments, python_flags=(), **env):
    command = [sys.executable, *python_flags, "-m", "runner", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def read_result(folder="out"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(folder, "result.json").read_text(), parse_constant=refuse)


def passing_checks(stored):
    return {name for name, check in stored["checks"].items() if check["passed"]}


def colour_folders(root, each=4, seed=0):
    """A folder of noisy pictures for each colour."""
    noise = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path(root, name).mkdir(parents=True)
        for number in range(each):
            pixels = np.add(colour, noise.integers(-30, 30, (24, 32, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{number}.png"))
    return root


def idx(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_digits(root, spell="{}", pack=bytes):
    """In MNIST's format, but made up: each class is a bright row in noise."""
    noise = np.random.default_rng(0)
    Path(root).mkdir(parents=True)
    for part, count in (("train", 320), ("t10k", 70)):
        labels, images = np.arange(count) % 10, noise.integers(0, 60, (count, 28, 28))
        images[np.arange(count), 2 * labels] = 255
        for name, array in ((f"{part}-images-idx3-ubyte", images), (f"{part}-labels-idx1-ubyte", labels)):
            Path(root, spell.format(name)).write_bytes(pack(idx(array)))
