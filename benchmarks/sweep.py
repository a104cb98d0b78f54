"""What a sweep costs for each job, against a fresh process for each. Run it on a quiet machine."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PHOTOS = Path(__file__).parent.parent / "datasets" / "photos"
JOB = ["device=cpu", "model=timm", "model.name=test_resnet", "model.pretrained=false"]
# The job's inference and no more: its photographs as one batch, once for the top-5 and twelve times for the timing.
SCRIPT = """
import pathlib, sys, timm, torch
from PIL import Image
model = timm.create_model("test_resnet").eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
batch = torch.stack([transform(Image.open(path).convert("RGB")) for path in pathlib.Path(sys.argv[1]).glob("*.jpg")])
with torch.no_grad():
    for _ in range(13):
        model(batch).topk(5)
"""


def fresh_processes(jobs: int) -> float:
    started = time.perf_counter()
    for _ in range(jobs):
        subprocess.run([sys.executable, "-c", SCRIPT, str(PHOTOS)], check=True)
    return time.perf_counter() - started


def sweep(jobs: int, folder: Path) -> tuple[float, list[tuple[float, float]]]:
    """On a new MLflow store. The seconds in all, and the time and the supervisor's MB at the end of each job."""
    command = [sys.executable, "-m", "runner", "-m", *JOB, f"seed=range({jobs})", "hydra.sweep.dir=sweep"]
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


def compare(jobs: int, rounds: int, folder: Path) -> None:
    pairs = [(fresh_processes(jobs), sweep(jobs, folder / f"round{number}")[0]) for number in range(rounds)]
    for name, seconds in zip(("fresh processes", "one sweep"), zip(*pairs, strict=True), strict=True):
        print(f"{jobs} jobs, {name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print(f"ratio: {statistics.median(fresh / swept for fresh, swept in pairs):.2f}")


def endure(jobs: int, folder: Path) -> None:
    _, marks = sweep(jobs, folder / "long")
    quarter = jobs // 4
    for first in range(0, 4 * quarter, quarter):
        (started, _), (ended, megabytes) = marks[first], marks[first + quarter - 1]
        each = (ended - started) / (quarter - 1)
        print(f"jobs {first + 1} to {first + quarter}: {each:.2f} s each; the supervisor then holds {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3, help="of both sides, alternating; 0 leaves this out")
    parser.add_argument("--long", type=int, default=200, help="jobs of the long sweep; 0 leaves it out")
    parser.add_argument("--keep", type=Path, help="a new folder in which the sweeps stay")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.rounds:
            compare(options.jobs, options.rounds, options.keep or Path(scratch))
        if options.long:
            endure(options.long, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
