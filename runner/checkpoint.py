"""All that a training run needs to go on, in one safetensors file, so that it is replaced whole or not at all.

The step number is also the place in the schedule and in the data and, with the seed, the random state.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from runner.errors import InvalidInput, describe, listing
from runner.files import atomically
from runner.step import State, Tensors

FORMAT = 1
METADATA_KEY = "runner_checkpoint"
FOLDER, FILE = "checkpoint", "state.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    state: State
    losses: list[float]
    course: dict[str, Any]  # what decides the steps to come, by config key

    def save(self, folder: Path) -> None:
        tensors = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for part, named in (("weights", self.state.weights), ("slots", self.state.slots)):
            tensors.update({f"{part}/{name}": tensor for name, tensor in named.items()})
        ours = {"format": FORMAT, "step": self.state.step, "course": self.course}
        with atomically(folder / FOLDER / FILE) as partial:
            safetensors.torch.save_file(tensors, str(partial), {METADATA_KEY: json.dumps(ours)})

    def require_fit(self, expected: State) -> None:
        stored, wanted = ({**state.weights, **state.slots} for state in (self.state, expected))
        faults = {
            "missing": wanted.keys() - stored.keys(),
            "not in this job": stored.keys() - wanted.keys(),
            "of another shape": {name for name in wanted.keys() & stored if wanted[name].shape != stored[name].shape},
        }
        if any(faults.values()):
            found = "; ".join(f"{fault}: {listing(names, 3)}" for fault, names in faults.items() if names)
            raise InvalidInput(f"mode.resume is of another model or optimizer. Tensors {found}")


def read_checkpoint(path: Path) -> Checkpoint:
    """`path` is the file, its folder, or the job's output folder."""
    file = next((each for each in (path / FOLDER / FILE, path / FILE, path) if each.is_file()), None)
    if file is None:
        raise InvalidInput(f"mode.resume: there is no checkpoint in {path}")
    try:
        with safetensors.safe_open(str(file), "pt") as opened:
            metadata = opened.metadata() or {}
        if METADATA_KEY not in metadata:
            raise InvalidInput(f"{file} holds weights alone; to start from them, use model.checkpoint")
        ours = json.loads(metadata[METADATA_KEY])
        if ours["format"] > FORMAT:
            raise InvalidInput(f"{file} has format {ours['format']}, from a newer runner; this one reads {FORMAT}")
        tensors = safetensors.torch.load_file(str(file))
        state = State(_part(tensors, "weights/"), _part(tensors, "slots/"), ours["step"])
        return Checkpoint(state, tensors["losses"].tolist(), ours["course"])
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise InvalidInput(f"cannot read the checkpoint {file}: {describe(error)}") from error


def _part(tensors: Tensors, prefix: str) -> Tensors:
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
