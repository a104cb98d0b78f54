"""A few examples that come with the package: photographs, or sentences for a model that takes text."""

from __future__ import annotations

from typing import Any

from runner.data import DataRequest
from runner.host.imports import resolve
from runner.tasks import task_of

from .corpus import Passage
from .text import Tokenized


class Samples(Tokenized):
    """For a model that takes no text this gives SamplePhotos, which needs timm."""

    description, repeat_batch = "the sample sentences", True

    def __new__(cls, request: DataRequest | None = None) -> Any:
        if request and not request.inputs.tokens:
            return resolve(f"{__package__}.sample_photos.SamplePhotos")(request)
        return super().__new__(cls)

    def __init__(self, request: DataRequest) -> None:
        task: Any = task_of(request.inputs)
        super().__init__(request, lambda: map(Passage, task.sample_texts))
