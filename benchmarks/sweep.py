"""What a sweep costs for each job. As a command, it shows whether that grows over a long sweep."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from runner.config.plan import STEADY_MALLOC

PHOTOS = Path(__file__).parent.parent / "datasets" / "photos"
JOB = ["device=cpu", "model=timm", "model.name=test_resnet", "model.pretrained=false"]
# The job's inference and no more: its photographs as one batch, for the top-5, the warm-up and the timed steps.
SCRIPT = """
import pathlib, sys, timm, torch
from PIL import Image
photos, jobs, steps = pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
for _ in range(jobs):
    model = timm.create_model("test_resnet").eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in photos.glob("*.jpg")])
    with torch.no_grad():
        for _ in range(1 + 2 + steps):
            model(batch).topk(5)
"""


def scripts(processes: int, jobs_in_each: int, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(processes):
        command = [sys.executable, "-c", SCRIPT, str(PHOTOS), str(jobs_in_each), str(steps)]
        subprocess.run(command, env=os.environ | STEADY_MALLOC, check=True)
    return time.perf_counter() - started


def sweep(jobs: int, steps: int, folder: Path) -> tuple[float, list[tuple[float, float]]]:
    """On a new MLflow store. The seconds in all, and the time and the supervisor's MB at the end of each job."""
    command = [sys.executable, "-m", "runner", "-m", *JOB, f"mode.steps={steps}", f"seed=range({jobs})"]
    command.append("hydra.sweep.dir=sweep")
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    folder.mkdir(parents=True)
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        supervisor = psutil.Process(process.pid)
        marks = [(time.perf_counter(), supervisor.memory_info().rss / 2**20) for _ in process.stderr]
    if process.returncode or len(marks) != jobs:
        raise SystemExit(f"the sweep in {folder} did not pass cleanly")
    return time.perf_counter() - started, marks


def one_round(jobs: int, steps: int, folder: Path) -> dict[str, float]:
    return {
        "a script, in a fresh process for each": scripts(jobs, 1, steps),
        "one sweep": sweep(jobs, steps, folder)[0],
        "the script, looping in one process": scripts(1, jobs, steps),
    }


def time_to_first_job(jobs: int, folder: Path) -> float:
    command = [sys.executable, "-m", "runner", "-m", *JOB, f"seed=range({jobs})", "tracking=false"]
    command.append(f"hydra.sweep.dir={folder}")
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not any(folder.glob("*/worker.log")):
            if process.poll() is not None:
                raise SystemExit(f"the sweep in {folder} ended before its first job")
            time.sleep(0.05)
        elapsed = time.perf_counter() - started
        process.terminate()
    return elapsed


def endure(jobs: int, steps: int, folder: Path) -> None:
    _, marks = sweep(jobs, steps, folder / "long")
    quarter = jobs // 4
    for first in range(0, 4 * quarter, quarter):
        (started, _), (ended, megabytes) = marks[first], marks[first + quarter - 1]
        each = (ended - started) / (quarter - 1)
        print(f"jobs {first + 1} to {first + quarter}: {each:.2f} s each; the supervisor then holds {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="timed steps of each job; 12 is the runner's default")
    parser.add_argument("--long", type=int, default=200, help="jobs of the sweep")
    parser.add_argument("--keep", type=Path, help="a new folder in which the sweep stays")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        endure(options.long, options.steps, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
