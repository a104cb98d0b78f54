"""MNIST's digits: the training set when training, and otherwise the test set."""

from __future__ import annotations

import hashlib
import math
import os
from pathlib import Path
from typing import Sequence
from urllib.request import urlopen

import torch

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput, raising
from runner.step import Tensors
from runner.storage.files import atomically

from .idx import read_idx

MEAN, DEVIATION = 0.1307, 0.3081
SUBFOLDERS = (".", "raw", "MNIST/raw")  # torchvision's layout too
MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"  # the one that torchvision uses
MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}


class Mnist(Dataset):
    classes = tuple("0123456789")

    def __init__(self, request: DataRequest, path: str | None = None) -> None:
        part = "train" if request.training else "t10k"
        names = (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
        images, labels = (_find(Path(path), name) if path else _download(name) for name in names)
        self.description = str(images)
        self._shape = request.inputs.shape
        self._pixels = read_idx(images, 3)
        self.labels = read_idx(labels, 1).tolist()
        if len(self.labels) != len(self._pixels):
            raise InvalidInput(f"{images} has {len(self._pixels)} images, but {labels} has {len(self.labels)} labels")
        if max(self.labels) >= len(self.classes):
            raise InvalidInput(f"{labels} has the label {max(self.labels)}, which is no digit")
        if math.prod(self._shape) != self._pixels[0].size:
            takes = f"inputs of shape {list(self._shape)}" if self._shape else "other inputs"
            raise InvalidInput(f"{images} has images of {list(self._pixels.shape[1:])}, but the model takes {takes}")

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{Path(self.description).name}:{index}"

    def example(self, index: int) -> Tensors:
        return {"input": self.batch([index])["input"][0]}

    def batch(self, indices: Sequence[int]) -> Tensors:
        pixels = torch.from_numpy(self._pixels[list(indices)]).reshape(len(indices), *self._shape)
        return {"input": (pixels / 255 - MEAN) / DEVIATION}


def _find(root: Path, name: str) -> Path:
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))  # the last is the name inside the archive
    for path in (root / folder / spelling for folder in SUBFOLDERS for spelling in spellings):
        if path.is_file():
            return path
    raise InvalidInput(f"there is no {name}, gzipped or not, in the folder {root}")


def _download(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path, url = cache / "runner" / "mnist" / f"{name}.gz", f"{MIRROR}{name}.gz"
    if not path.exists():
        advice = "Name a folder of MNIST's files with data.path"
        with raising(InvalidInput, f"cannot download {url}", advice=advice), urlopen(url, timeout=30) as response:
            content = response.read()
        if hashlib.md5(content).hexdigest() != MD5[name]:
            raise InvalidInput(f"{url} does not have its published checksum. {advice}")
        with atomically(path) as partial:
            partial.write_bytes(content)
    return path
