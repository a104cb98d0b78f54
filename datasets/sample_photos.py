"""A few photographs that come with the package. photos/CREDITS.md names their makers."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from runner.data import DataRequest

from .images import Images

PHOTOS = Path(__file__).parent / "photos"


class SamplePhotos(Images):
    repeat_batch = True

    def __init__(self, request: DataRequest) -> None:
        super().__init__(request, str(PHOTOS))
        self.description = "the sample photographs"
        self._photos = len(self.files)
        if request.training:  # a batch of repeated images would hide faults in indexing it
            self.files = [self.files[index % self._photos] for index in range(max(self._photos, request.batch_size))]

    def image(self, index: int) -> Image.Image:
        """An index beyond the photographs gives a seeded crop of one."""
        photo = super().image(index)
        if index < self._photos:
            return photo
        left, top, right, bottom = np.random.RandomState(index).uniform(0, 0.3, 4) * (photo.size * 2)
        return photo.crop((left, top, photo.width - right, photo.height - bottom))
