"""What stands for the model in a job that has an executable file, but not the model's code."""

from __future__ import annotations

from torch import nn

from runner.executables.manifest import ModelFacts, reading_manifest
from runner.executables.model_exec import ExecutableFile
from runner.model import InputSpec, Model, TextSpec, TokenSpec
from runner.tasks.base import Classes
from runner.tasks.classification import classes_of_head


def classes(stored: ModelFacts, ids: list[str] | None) -> Classes | None:
    """Those of the file's head. `ids` are their names, which other weights may have changed."""
    if not (stored.class_ids and stored.labels):
        return None
    if ids == stored.class_ids:
        return Classes(stored.class_ids, stored.labels)
    return classes_of_head(len(stored.class_ids), ids)


class StoredModel(Model):
    def __init__(self, file: ExecutableFile) -> None:
        self._file, facts = file, file.manifest.model
        with reading_manifest(file.path):
            if facts.input_shape is None:
                self.inputs = InputSpec(batch={key: x.clone() for key, x in file.sample.items()}, task=facts.task)
            else:
                text = TextSpec(**facts.text) if facts.text else None
                # A file never chooses which code runs.
                tokens = TokenSpec(**{**facts.tokens, "trust_remote_code": False}) if facts.tokens else None
                self.inputs = InputSpec(
                    tuple(facts.input_shape),
                    facts.preprocessing,
                    text=text,
                    task=facts.task,
                    tokens=tokens,
                    problem_type=facts.problem_type,
                )

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        return self._file.model()
