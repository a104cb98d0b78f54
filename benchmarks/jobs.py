"""The rows of `benchmarks.peers` about whole commands: the time to a verdict, memory, and how steady timings are."""

import functools
import io
import json
import math
import shutil
import statistics
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import runner
from benchmarks import sweep
from benchmarks.measuring import ROOT, compare, job, python, seconds, show, step_ms

FIVE_LINES = """
import onnxruntime, timm, torch
model, x = timm.create_model("resnet18", pretrained=True).eval(), torch.randn(8, 3, 224, 224)
torch.onnx.export(model, (x,), "model.onnx", input_names=["x"])
[y] = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=1e-3, atol=1e-3)
"""
SMALL = ("model=timm", "model.name=test_resnet", "model.pretrained=false", "tracking=false")
LARGE = {
    "distilgpt2": ("model=hf", "model.name=distilbert/distilgpt2", "batch_size=2", "model.sequence_length=16"),
    "bert_large": ("model=bert_large", "batch_size=1", "mode.steps=1"),
}
LAST_RELEASE = "2496531"
PAIRS, JOBS_IN_EACH = 5, 2


def verdict() -> None:
    sides = {"`runner`": lambda: _cold("-m", "runner", "hydra.run.dir=out")}
    sides["a five-line script"] = lambda: _cold("-c", FIVE_LINES)
    for side in sides.values():
        side()  # makes the store and the bytecode
    compare("`python -m runner`, cold cache", "s", sides, rounds=5)


def release() -> None:
    """Against the code of the last release, from git's history."""
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(released := Path("released").absolute(), filter="data")
    keys, roots = ("device=mncore2", "mode=train"), {"`runner`": ROOT, f"release {LAST_RELEASE}": released}
    sides = {}
    for number, (name, root) in enumerate(roots.items()):
        command = functools.partial(_cold, "-m", "runner", *keys, root=root)
        command("model=linear", f"hydra.run.dir=first{number}")  # makes the store and the bytecode
        sides[name] = functools.partial(command, f"hydra.run.dir=out{number}")
    compare(f"`{' '.join(keys)}`, cold cache", "s", sides, rounds=2)


def _cold(*arguments: str, root: Path = ROOT) -> float:
    shutil.rmtree("cache", ignore_errors=True)
    return seconds(lambda: python(*arguments, as_a_user=True, root=root))


def failing() -> None:
    """One layer's output is 50% too large."""
    planted = ("--config-dir", str(ROOT / "tests" / "plugins"), "device=planted", "device.module=layer2.0.conv1")

    def wall(mode: str, fault: str | None) -> float:
        keys = (f"mode={mode}", f"device.fault={fault or 'null'}", "tracking=false", "cache_dir=null")
        taken = seconds(lambda: python("-m", "runner", *planted, *keys, "hydra.run.dir=out", may_fail=bool(fault)))
        if json.loads(Path("out/result.json").read_text())["verdict"] != ("failed" if fault else "passed"):
            raise SystemExit("the planted fault did not decide the verdict")
        return taken

    for mode, rounds in (("infer", 3), ("train", 1)):
        sides = {"it fails": functools.partial(wall, mode, "forward"), "it passes": functools.partial(wall, mode, None)}
        compare(f"resnet18, `mode={mode}`, whole process", "s", sides, rounds)


def kernel() -> None:
    x = torch.randn(1000, 1000, requires_grad=True)

    def check() -> None:
        if not runner.check(lambda x: x * x.sigmoid(), x, reference=functional.silu):
            raise SystemExit("the kernel does not match")

    sides = {"`runner.check`": step_ms(check, 1)}
    sides["the reference, forward and backward"] = step_ms(lambda: functional.silu(x).backward(x), 20)
    compare("SiLU on 1 million elements, warm", "ms", sides, rounds=7)


def large() -> None:
    for name, keys in LARGE.items():
        metrics = job(*keys, "mode=train", "tracking=false")
        show(f"{name}, a training job with all checks", "MB", {"peak memory": [metrics["peak_rss_mb"]]})
        show("", "s", {"whole process": [metrics["process_s"]]})


def sweeps() -> None:
    rounds = [sweep.one_round(20, 12, Path(f"round{number}")) for number in range(2)]
    show("20 small jobs", "s", {side: [each[side] for each in rounds] for side in rounds[0]})
    show("a sweep of 2,000", "s", {"until its first job starts": [sweep.time_to_first_job(2000, Path("many"))]})


def steadiness() -> None:
    """Like sweeps of one program, and sweeps on a device whose every step takes 25% longer."""

    def swept(folder: str, *keys: str) -> str:
        python("-m", "runner", "-m", *SMALL, *keys, f"seed=range({JOBS_IN_EACH})", f"hydra.sweep.dir={folder}")
        return folder

    like, slower = [], []
    for number in range(PAIRS):
        old = swept(f"like{number}a")
        like.append((old, swept(f"like{number}b")))
        slower.append((old, swept(f"slower{number}", "device._target_=benchmarks.slower.Slower")))
    metrics = [json.loads(path.read_text())["metrics"] for path in Path().glob("like*/*/result.json")]
    for name in ("step_ms_p50", "speed_up"):
        found = [each[name] for each in metrics if name in each]  # a job may withhold its speed-up
        shares = [x / statistics.median(found) for x in found]
        show(f"`{name}`, of {len(found)} among {len(metrics)} like jobs", "", {"over its median": shares or [math.nan]})
    print(f"| `diff` of {PAIRS} pairs of like sweeps | regressions | {_regressions(like)} | |")
    print(f"| the same, with one side 25% slower | regressions | {_regressions(slower)} | |", flush=True)


def _regressions(pairs: list[tuple[str, str]]) -> str:
    reports = [json.loads(python("-m", "runner", "diff", *pair, "--format=json", may_fail=True)) for pair in pairs]
    return f"{sum(report['regressions'] for report in reports)} of {len(pairs) * JOBS_IN_EACH} jobs"


def many_images() -> None:
    noise, figures = np.random.default_rng(0), {}
    for number in range(100):
        Image.fromarray(noise.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(f"{number}.png")
    for count in (10_000, 100_000):
        Path(str(count)).mkdir()
        for number in range(count):
            Path(str(count), f"{number}.png").hardlink_to(f"{number % 100}.png")
        keys = ("model=linear", "model.input_shape=[3,32,32]", "data=images", f"data.path={count}", "tracking=false")
        figures[f"{count:,} images"] = [job(*keys)["process_s"]]
    show("a linear model on small images, whole process", "s", figures)


ROWS = {row.__name__: row for row in (verdict, release, failing, kernel, large, sweeps, steadiness, many_images)}
