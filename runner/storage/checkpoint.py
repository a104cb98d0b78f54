"""All that a training run needs to go on, in one safetensors file, so that it is replaced whole or not at all.

The step number is also the place in the schedule and in the data and, with the seed, the random state.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from runner.errors import InvalidInput, raising, require_known_format
from runner.step import LAYOUT, State, Tensors
from runner.storage.weights import describe_mismatch, fingerprint, read_metadata, require_checksum, save_tensors

FORMAT = 1
METADATA_KEY = "runner_checkpoint"
FOLDER, FILE = "checkpoint", "state.safetensors"
IN_BLOCKS = "shuffled in blocks"  # a setting. A checkpoint without it shuffled all examples of a corpus together


@dataclass(frozen=True)
class Checkpoint:
    state: State
    losses: list[float]
    settings: dict[str, Any]  # the settings that affect later steps, by config key
    evaluations: list[dict[str, float]] = field(default_factory=list)  # during training, each with its `step`

    def save(self, folder: Path) -> None:
        tensors = {"losses": torch.tensor(self.losses, dtype=torch.float64), **flat_tensors(self.state)}
        ours = {"format": FORMAT, "step": self.state.step, "course": self.settings, "sha256": fingerprint(tensors)}
        ours["evaluations"] = self.evaluations
        save_tensors(folder / FOLDER / FILE, tensors, {METADATA_KEY: json.dumps(ours)})

    def require_fit(self, expected: State) -> None:
        stored, wanted = ({**state.weights, **state.slots} for state in (self.state, expected))
        if LAYOUT in stored and LAYOUT in wanted:  # a custom optimizer's slots are not known before it has run
            stored, wanted = dict(self.state.weights), dict(expected.weights)
        if faults := describe_mismatch(stored, wanted, "this job"):
            raise InvalidInput(f"mode.resume is of another model or optimizer. Tensors {faults}")


def read_checkpoint(
    path: Path, key: str = "mode.resume", *, with_tensors: bool = True, verify: bool = True
) -> Checkpoint:
    """`path` is the file, its folder, or the job's output folder. `verify` reads all of it, for its checksum."""
    file = next((each for each in (path / FOLDER / FILE, path / FILE, path) if each.is_file()), None)
    if file is None:
        raise InvalidInput(f"{key}: there is no checkpoint in {path}")
    with raising(InvalidInput, f"cannot read the checkpoint {file}"):
        metadata = read_metadata(file)
        if METADATA_KEY not in metadata:
            raise InvalidInput(f"{file} holds weights alone; to start from them, use model.checkpoint")
        ours = json.loads(metadata[METADATA_KEY])
        require_known_format(file, ours["format"], FORMAT)
        if not with_tensors:
            return Checkpoint(State({}, step=ours["step"]), [], ours["course"])
        tensors = safetensors.torch.load_file(str(file))
        if verify:
            require_checksum(file, tensors, ours.get("sha256"))
        state = state_from(tensors, ours["step"])
        return Checkpoint(state, tensors["losses"].tolist(), ours["course"], ours.get("evaluations", []))


def is_checkpoint(path: Path) -> bool:
    try:
        return METADATA_KEY in read_metadata(path)
    except (OSError, safetensors.SafetensorError):
        return False


def flat_tensors(state: State) -> Tensors:
    parts = {"weights": state.weights, "slots": state.slots}
    return {f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()}


def state_from(tensors: Tensors, step: int) -> State:
    return State(under_prefix(tensors, "weights/"), under_prefix(tensors, "slots/"), step)


def under_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
