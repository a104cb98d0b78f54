"""Files of weights: safetensors, which we also write, and torch's own, read without running their pickles."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import pickle
import re
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Iterator, Sequence

import safetensors
import safetensors.torch
import torch
from torch import nn

from runner.errors import InvalidInput, listing, raising, require_known_format, suggest
from runner.step import Tensors, snapshot
from runner.storage.files import atomically

log = logging.getLogger(__name__)

FORMAT = 1
METADATA_KEY = "runner"
COMPILED = "_orig_mod."  # which torch.compile puts into the names of any module that it wraps
# Where training frameworks keep the plain weights, in order of preference.
WRAPPERS = ("state_dict", "model", "model_state_dict", "module", "net")
DEEPEST = 3  # dicts within dicts


@dataclass(frozen=True)
class WeightsFile:
    path: Path | str  # as messages name it
    tensors: Tensors
    classes: list[str] | None = None  # what the head's outputs stand for
    source: str | None = None  # where cached weights first came from

    def load_into(self, model: nn.Module, *, new_head: int | None = None, advice: str = "") -> None:
        """Load every tensor or refuse. The tensors of a head with `new_head` outputs may keep their fresh values."""
        own = model.state_dict()
        unstored = dict(model.named_buffers()).keys() - own.keys()  # a device's state has these, a state dict has not
        tensors = {name: x for name, x in _under_names_of(own, self.tensors).items() if name not in unstored}
        reshaped = {name for name, tensor in tensors.items() if name in own and own[name].shape != tensor.shape}
        tensors.update({name: own[name] for name in reshaped if own[name].shape[:1] == (new_head,)})
        loaded = {own[name].data_ptr() for name in tensors if name in own}  # a tied tensor may be stored once
        optional = {name for name, x in own.items() if x.data_ptr() in loaded or name.endswith("num_batches_tracked")}
        wanted = {name: tensor for name, tensor in own.items() if name in tensors or name not in optional}
        if faults := describe_mismatch(tensors, wanted, "the model"):
            raise InvalidInput(f"{self.path} does not fit the model. Tensors {faults}. {advice}")
        _untie_where_different(model, tensors)
        model.load_state_dict(tensors, strict=False)


def _untie_where_different(model: nn.Module, tensors: Tensors) -> None:
    """Or one value would overwrite the other. transformers does so too, and FLAN-T5 depends on it."""
    first_values: dict[int, torch.Tensor] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in tensors:
            continue
        first = first_values.setdefault(id(parameter), tensors[name])
        if first is not tensors[name] and not torch.equal(first, tensors[name]):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(parameter))


def describe_mismatch(given: Tensors, wanted: Tensors, owner: str) -> str:
    """How the names and shapes of `given` differ from those that `owner` wants; empty if they do not."""
    faults = {
        "missing": list(wanted.keys() - given.keys()),
        f"not in {owner}": list(given.keys() - wanted.keys()),
        "of another shape": [
            f"{name} {list(given[name].shape)} ({owner}'s is {list(tensor.shape)})"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    return "; ".join(f"{fault}: {listing(names)}" for fault, names in faults.items() if names)


def read_weights(path: Path, key: str | None = None) -> WeightsFile:
    """`key` chooses among the state dicts of a torch file."""
    with raising(InvalidInput, f"cannot read weights from {path}"):
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # its JSON header follows a length of 8 bytes
        if is_safetensors and key:
            raise InvalidInput(f"{path} holds one set of weights; leave model.checkpoint_key out")
        return _read_safetensors(path) if is_safetensors else WeightsFile(path, _unprefixed(read_state_dict(path, key)))


def save_weights(
    path: Path, model: nn.Module, *, classes: Sequence[str] | None = None, source: str | None = None
) -> None:
    tensors = snapshot(model.state_dict())
    ours = {"format": FORMAT, "classes": list(classes) if classes else None, "source": source}
    save_tensors(path, tensors, {"format": "pt", METADATA_KEY: json.dumps({**ours, "sha256": fingerprint(tensors)})})


def save_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    with atomically(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it. safetensors would let only the owner read it
        safetensors.torch.save_file(tensors, str(partial), metadata)
        partial.chmod(mode)


def require_checksum(path: Path, tensors: Tensors, stored: str | None) -> None:
    """A file of an earlier release has none."""
    if stored and stored != fingerprint(tensors):
        raise InvalidInput(f"{path} is damaged: its tensors do not have the checksum that was saved with them")


def fingerprint(tensors: Tensors) -> str:
    """SHA-256 of the names and values, whatever file they came from."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        flat = tensor.contiguous().flatten()  # a single element counts as contiguous, whatever its stride
        digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(str(path), "pt") as file:
        return file.metadata() or {}


def _read_safetensors(path: Path) -> WeightsFile:
    ours = json.loads(read_metadata(path).get(METADATA_KEY, "{}"))
    require_known_format(path, ours.get("format", FORMAT), FORMAT)
    tensors = safetensors.torch.load_file(str(path))
    require_checksum(path, tensors, ours.get("sha256"))
    return WeightsFile(path, _unprefixed(tensors), ours.get("classes"), ours.get("source"))


def _under_names_of(own: Tensors, tensors: Tensors) -> Tensors:
    """Without a prefix that every name has, such as `model.`, as far as that makes them fit."""
    own_names = {name.replace(COMPILED, ""): name for name in own}
    first = next(iter(tensors), "")
    prefixes = [first[: place + 1] for place, letter in enumerate(first) if letter == "."]
    lengths = [0, *(len(prefix) for prefix in prefixes if all(name.startswith(prefix) for name in tensors))]
    cut = max(lengths, key=lambda length: sum(name[length:] in own_names for name in tensors))
    return {own_names.get(name[cut:], name[cut:]): tensor for name, tensor in tensors.items()}


def _unprefixed(tensors: Tensors) -> Tensors:
    """Without the prefixes that DataParallel and torch.compile add."""
    tensors = {name.replace(COMPILED, ""): x for name, x in tensors.items()}
    if tensors and all(name.startswith("module.") for name in tensors):
        return _unprefixed({name.partition(".")[2]: x for name, x in tensors.items()})
    return tensors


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
        advice = f"It also has {listing(others)}; model.checkpoint_key chooses."
        log.warning(f"Reading the weights under {chosen!r} in {path}. {advice}")
    return found[chosen]


def _load(path: Path) -> Any:
    try:
        with _ignoring_objects(path):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"(?:GLOBAL|[Uu]nsupported class) ([\w.]+)", str(error)):
            cause = f"its pickle names {named[1]}"
        elif zipfile.is_zipfile(path):
            cause = "its pickle builds objects other than tensors"
        else:
            raise InvalidInput(f"{path} is neither safetensors nor a torch file of weights only") from error
        raise InvalidInput(f"{path} is not read, since {cause}. Save the state dict alone") from error


def _ignoring_objects(path: Path) -> ContextManager[Any]:
    serialization = torch.serialization
    if not (hasattr(serialization, "get_unsafe_globals_in_checkpoint") and zipfile.is_zipfile(path)):  # torch 2.6
        return nullcontext()
    names = serialization.get_unsafe_globals_in_checkpoint(path)
    return serialization.safe_globals([(_Unread, name) for name in names])


def _state_dicts(content: Any, *keys: str) -> Iterator[tuple[str, Tensors]]:
    if not (isinstance(content, dict) and all(isinstance(key, str) for key in content)):
        return
    if (content or not keys) and all(isinstance(value, torch.Tensor) for value in content.values()):
        yield ".".join(keys), content
    elif len(keys) < DEEPEST:
        for key, value in content.items():
            yield from _state_dicts(value, *keys, key)
