"""Starts a worker for each library that the cases need, and reads what they found."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.replay.programs import Case

ROOT = Path(__file__).parents[2]
SIDES = ("fault", "twin")


def run(stage: str, cases: Sequence[Case], folder: Path) -> None:
    """Leaves out what the folder already has."""
    by_library = defaultdict(list)
    for case in cases:
        for side in SIDES:
            if read(stage, case, side, folder) is None:
                _, library = case.side(side)
                by_library[library].append(f"{case.name}:{side}")
    for library, trials in by_library.items():
        command = [sys.executable, "-m", "benchmarks.replay.worker", stage, str(folder), *trials]
        subprocess.run(command, env=os.environ | _environment(library), stdout=sys.stderr, check=True)


def read(stage: str, case: Case, side: str, folder: Path) -> Any:
    """None if the process left nothing, as after a crash."""
    path = folder / f"{stage}-{case.name}-{side}.pt"
    return torch.load(path) if path.exists() else None


def _environment(library: str | None) -> dict[str, str]:
    folders = [ROOT]
    if library:
        folders.append(ROOT / ".venvs" / library)
        if not folders[-1].is_dir():
            raise SystemExit(f"{folders[-1]} is missing; `make bench-replay` installs it")
    return {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}
