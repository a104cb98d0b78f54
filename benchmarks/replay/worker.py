"""`worker STAGE FOLDER NAME:SIDE...` runs programs that need the same library, each in a process of its own."""

import importlib
import multiprocessing
import sys
from pathlib import Path

import torch
import torch._inductor.compile_fx  # slow to import, so the processes share it

from benchmarks.replay.cases import CASES

TIMEOUT = 600


def main(stage: str, folder: str, *trials: str) -> None:
    for trial in trials:
        process = multiprocessing.get_context("fork").Process(target=_run, args=(stage, Path(folder), trial))
        process.start()
        process.join(TIMEOUT)
        process.kill()


def _run(stage: str, folder: Path, trial: str) -> None:
    print(f"{stage}: {trial}", file=sys.stderr, flush=True)
    name, side = trial.split(":")
    build, _ = CASES[name].side(side)
    torch.manual_seed(0)
    found = importlib.import_module(f"benchmarks.replay.{stage}").run(build())
    torch.save(found, folder / f"{stage}-{name}-{side}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
