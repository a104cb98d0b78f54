"""This project beside its baselines, as the rows of a Markdown table. Run it on a quiet machine."""

import argparse
import contextlib
import copy
import functools
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import baselines
from benchmarks.jobs import ROWS as JOB_ROWS
from benchmarks.measuring import ROOT, compare, in_turn, job, python, seconds, show, step_ms
from runner.config.plan import STEADY_MALLOC
from runner.data import BatchSource
from runner.devices.base import Outcome
from runner.host.machine import hardware

MODELS = ("resnet18", "mobilenetv2_100", "vit_tiny_patch16_224")
TINY = ("model=linear", "mode=train", "batch_size=32", "optimizer.lr=1e-4", "mode.checkpoint_every=0")
TINY_STEPS = 10_000


def inference() -> None:
    for name in MODELS:
        model, batch = baselines.workload(name)
        x = batch["input"]
        steps: dict[str, Callable[[], object]] = {
            "eager": baselines.eager_inference(model, x),
            "hand-exported ONNX": baselines.hand_exported(model, x),
            "`onnxruntime`": functools.partial(baselines.ours(model, {"input": x}, training=False), input=x),
        }
        compare(f"{name}, inference", "ms", {side: step_ms(step, 1) for side, step in steps.items()}, rounds=45)


def training() -> None:
    for name in MODELS:
        model, batch = baselines.workload(name)
        steps = {"eager": baselines.eager_training(copy.deepcopy(model), batch)}
        if name == "resnet18":  # each takes a minute or two to compile
            steps["inductor"] = baselines.eager_training(copy.deepcopy(model), batch, inductor=True)
        for device in ("onnxruntime", "openvino"):
            steps[f"`{device}`"] = functools.partial(baselines.ours(model, batch, training=True, device=device), batch)
        compare(f"{name}, training step", "ms", {side: step_ms(step, 1) for side, step in steps.items()}, rounds=21)


def gpu() -> None:
    if not torch.cuda.is_available():
        print("| `cuda`, `inductor` on a GPU | not run: there is none | | |")
        return
    for name in MODELS:
        model, batch = baselines.workload(name)
        on_gpu = {key: tensor.cuda() for key, tensor in batch.items()}
        torch.backends.cudnn.allow_tf32 = False  # as on our devices
        steps = {"eager": baselines.eager_training(copy.deepcopy(model).cuda(), on_gpu)}
        for device in ("cuda", "inductor"):
            steps[f"`{device}`"] = functools.partial(baselines.ours(model, batch, training=True, device=device), batch)
        work = f"{name}, training step on {torch.cuda.get_device_name()}"
        compare(work, "ms", {side: step_ms(step, 20) for side, step in steps.items()}, rounds=7)


def reported() -> None:
    """Both clocks time the same steps, since one step differs from the next by more than the 5% at stake."""
    model, batch = baselines.workload("resnet18")
    compiled, outcomes = baselines.ours(model, batch, training=True), list[Outcome]()
    steps = compiled._live().run(BatchSource.repeating(batch), 12)
    outside = [1000 * seconds(lambda: outcomes.append(next(steps))) for _ in range(12)]
    figures = {"a bare loop": outside[2:], "as a run reports it": [1000 * each.seconds for each in outcomes[2:]]}
    show("resnet18, time of a training step", "ms", figures)


def tiny() -> None:
    batch = {"input": torch.randn(32, 784), "label": torch.randint(10, (32,))}
    eager = baselines.eager_training(torch.nn.Linear(784, 10), batch)
    job(*TINY)  # makes the store
    loops: list[float] = []
    jobs: dict[str, list[dict[str, float]]] = {"untracked": [], "tracked": []}
    for number in range(7):
        loops.append(1000 * seconds(lambda: [eager() for _ in range(TINY_STEPS)]) / TINY_STEPS)
        for side in in_turn(jobs, number):
            jobs[side].append(job(*TINY, f"mode.steps={TINY_STEPS}", f"tracking={side == 'tracked'}"))
    tracked = [1000 * each["run_s"] / TINY_STEPS for each in jobs["tracked"]]
    show("784-to-10 training step", "ms", {"an eager loop": loops, "the runner, tracking on": tracked})
    for work, metric in ((f"{TINY_STEPS:,} such steps", "run_s"), ("the same, whole process", "process_s")):
        show(work, "s", {side: [each[metric] for each in own] for side, own in jobs.items()})


def compiling() -> None:
    figures: dict[str, list[float]] = {"`make_fx` and stock export": [], "inductor": [], "ours": [], "ours, cached": []}
    for _ in range(2):
        shutil.rmtree("cache", ignore_errors=True)
        jobs = [job("mode=train", "mode.steps=2", "mode.checkpoint_every=0", "tracking=false") for _ in range(2)]
        if [each["cache_hit"] for each in jobs] != [False, True]:
            raise SystemExit("the second job did not hit the cache")
        others = [_apart(name) for name in ("compile_with_stock_export", "compile_with_inductor")]
        for own, figure in zip(figures.values(), [*others, *(each["compile_s"] for each in jobs)], strict=True):
            own.append(figure)
    show("resnet18, compiling the training step", "s", figures)


def start() -> None:
    job()  # fills the cache and makes the store
    sides = {"`import timm`": lambda: seconds(lambda: python("-c", "import timm"))}
    sides["`python -m runner`"] = lambda: job()["process_s"]
    compare("whole process, warm cache", "s", sides, rounds=5)


def images() -> None:
    photos = sorted((ROOT / "datasets" / "photos").glob("*.jpg"))
    for count in (100, 1000):
        Path(str(count)).mkdir()
        for number in range(count):
            Path(str(count), f"{number}.jpg").symlink_to(photos[number % len(photos)])
    runs = {f"{count:,} images": job("data=images", f"data.path={count}", "tracking=false") for count in (100, 1000)}
    for work, metric, unit in (("`mode=infer` with parity", "run_s", "s"), ("its peak memory", "peak_rss_mb", "MB")):
        show(work, unit, {side: [metrics[metric]] for side, metrics in runs.items()})


def memory() -> None:
    sides = {"eager": lambda: _apart("memory_of_eager"), "`onnxruntime`": lambda: _apart("memory_of_ours")}
    compare("resnet50, training, peak memory", "MB", sides, rounds=1)


def _apart(name: str) -> float:
    return float(python("-m", "benchmarks.baselines", name).split()[-1])


ROWS = {row.__name__: row for row in (inference, training, reported, tiny, compiling, start, images, memory, gpu)}
ROWS |= JOB_ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    chosen = parser.parse_args().rows or ROWS
    if unknown := set(chosen) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)}")
    # A worker has these, and they help eager PyTorch most. glibc reads them at the start alone.
    if not STEADY_MALLOC.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, {**STEADY_MALLOC, **os.environ})
    warnings.simplefilter("ignore")
    print(", ".join(f"{key}: {value}" for key, value in hardware(None).entries().items()), end="\n\n")
    print("| Work | Side | Median (range) | First side over this |\n|---|---|---|---|", flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            ROWS[name]()


if __name__ == "__main__":
    main()
