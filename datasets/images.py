"""Image files: one, a folder of them, a folder for each class, or a folder and a file of labels."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Sequence

import numpy as np
import torch
from PIL import Image

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput
from runner.host.seeding import seeded
from runner.step import Tensors
from runner.storage.images import read_rgb

from .folders import class_folders, find_files, split_folder
from .image_transforms import image_transform
from .label_file import LabelFile

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow may be unable to read these. Ignoring them silently would change an accuracy.
SUFFIXES |= {".dng", ".heic", ".heif", ".jp2", ".jxl"}


class Images(Dataset):
    def __init__(self, request: DataRequest, path: str, labels: str | None = None, augment: bool | None = None) -> None:
        shape = request.inputs.shape
        if len(shape) != 3 or shape[0] not in (1, 3):
            takes = f"inputs of shape {list(shape)}" if shape else "other inputs"
            raise InvalidInput(f"images need a model whose input is [1 or 3, height, width]; this one takes {takes}")
        self._grey = shape[0] == 1
        self._transform = image_transform(request.inputs)
        self._augment = image_transform(request.inputs, augment=True) if augment and request.training else None

        root = split_folder(Path(path), request.training, SUFFIXES)
        self.description = str(root)
        self.files = [root] if root.is_file() else find_files(root, SUFFIXES)
        if not self.files:
            raise InvalidInput(f"there are no images in {root} (looked for {', '.join(sorted(SUFFIXES))})")
        if labels:
            listed = LabelFile(Path(labels), Path(path), SUFFIXES)
            names = listed.labels_of(self.files, request.training)
            self.files = list(names)
            self.classes = listed.classes
            self.classes_are_numbers = listed.are_numbers
            self.description += listed.remark(request.training)
        else:
            self.classes = class_folders(root, self.files)
            names = {file: file.relative_to(root).parts[0] for file in self.files} if self.classes else {}
        if request.skip_damaged:  # all are decoded now, since the batches and their order must be known beforehand
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                faults = list(pool.map(_fault, self.files))
            self.skipped = list(filter(None, faults))
            self.files = [file for file, fault in zip(self.files, faults) if not fault]
        if self.classes:
            numbers = {name: number for number, name in enumerate(self.classes)}
            self.labels = [numbers[names[file]] for file in self.files]

    def __len__(self) -> int:
        return len(self.files)

    def name(self, index: int) -> str:
        return str(self.files[index])

    def example(self, index: int) -> Tensors:
        return {"input": self._transform(self._in_mode(index))}

    def prepare(self, indices: Sequence[int], seed: Sequence[int]) -> Callable[[], Tensors]:
        if not (augment := self._augment):
            return super().prepare(indices, seed)
        images = [self._in_mode(index) for index in indices]

        def augmented() -> Tensors:
            # timm draws from the global generators, so this must not run beside the model's dropout.
            with seeded(int(np.random.RandomState(seed).randint(2**31))):
                return {"input": torch.stack([augment(image) for image in images])}

        return augmented

    def _in_mode(self, index: int) -> Image.Image:
        return self.image(index).convert("L") if self._grey else self.image(index)

    def image(self, index: int) -> Image.Image:
        try:
            return read_rgb(self.files[index])
        except InvalidInput as error:
            raise InvalidInput(f"{error}. data.on_error=skip would leave it out, and say so") from error


def _fault(file: Path) -> str | None:
    try:
        read_rgb(file)
    except InvalidInput as error:
        return str(error)
    return None
