"""Finding the state dict in a file of `torch.save`, without running the code that its pickle names."""

from __future__ import annotations

import logging
import pickle
import re
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager, Iterator

import torch

from runner.errors import InvalidInput, listing, suggest
from runner.step import Tensors

log = logging.getLogger(__name__)

# Where training frameworks keep the plain weights, in order of preference.
WRAPPERS = ("state_dict", "model", "model_state_dict", "module", "net")
DEEPEST = 3  # dicts within dicts


class _Unread:
    """Stands for each object that is no tensor or plain data, such as the arguments of a training script."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_state_dict(path: Path, key: str | None = None) -> Tensors:
    """`key` chooses among several, with dots between the levels."""
    content = _load(path)
    found = dict(_state_dicts(content))
    if key is not None:
        if key not in found:
            raise InvalidInput(f"model.checkpoint_key: {path} has no weights under {key!r}. {suggest(key, found)}")
        return found[key]
    usual = [name for name in found if set(name.split(".")) <= {"", *WRAPPERS}]
    if not found:
        whole = "; it holds a pickled object, so save its state_dict() instead" if isinstance(content, _Unread) else ""
        raise InvalidInput(f"{path} holds no state dict{whole}")
    if not usual:
        raise InvalidInput(f"{path} has tensors under {listing(found)}; choose with model.checkpoint_key")
    chosen = min(usual, key=lambda name: [WRAPPERS.index(part) for part in name.split(".") if part])
    if others := [name for name in found if name != chosen and len(found[name]) >= len(found[chosen])]:
        log.warning(
            f"Reading the weights under {chosen!r} in {path}. It also has {listing(others)}; "
            "model.checkpoint_key chooses."
        )
    return found[chosen]


def _load(path: Path) -> Any:
    try:
        with _passing_over_objects(path):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"(?:GLOBAL|[Uu]nsupported class) ([\w.]+)", str(error)):
            cause = f"its pickle names {named[1]}"
        elif zipfile.is_zipfile(path):
            cause = "its pickle builds objects other than tensors"
        else:
            raise InvalidInput(f"{path} is neither safetensors nor a torch file of weights only") from error
        raise InvalidInput(f"{path} is not read, since {cause}. Save the state dict alone") from error


def _passing_over_objects(path: Path) -> ContextManager[Any]:
    serialization = torch.serialization
    if not (hasattr(serialization, "get_unsafe_globals_in_checkpoint") and zipfile.is_zipfile(path)):  # torch 2.6
        return nullcontext()
    return serialization.safe_globals(
        [(_Unread, name) for name in serialization.get_unsafe_globals_in_checkpoint(path)]
    )


def _state_dicts(content: Any, *keys: str) -> Iterator[tuple[str, Tensors]]:
    if not (isinstance(content, dict) and all(isinstance(key, str) for key in content)):
        return
    if (content or not keys) and all(isinstance(value, torch.Tensor) for value in content.values()):
        yield ".".join(keys), content
    elif len(keys) < DEEPEST:
        for key, value in content.items():
            yield from _state_dicts(value, *keys, key)
