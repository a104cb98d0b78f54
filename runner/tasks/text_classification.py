"""Classification of texts."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor, nn

from runner.step import Tensors
from runner.tasks.base import Classes
from runner.tasks.classification import classes_of_head, classified
from runner.tasks.text import TextTask


class TextClassifier(nn.Module):
    def __init__(self, network: nn.Module, problem_type: str | None) -> None:
        super().__init__()
        self.network, self.problem_type = network, problem_type

    def forward(self, input_ids: Tensor, attention_mask: Tensor, label: Tensor | None = None) -> Tensors:
        return classified(self.network(input_ids=input_ids, attention_mask=attention_mask), label, self.problem_type)


class TextClassification(TextTask):
    has_classes = True

    def wrap(self, network: nn.Module) -> nn.Module:
        return TextClassifier(network, self.inputs.problem_type)

    def head_classes(self, outputs: Tensors, ids: Sequence[str] | None) -> Classes:
        return classes_of_head(outputs["logits"].shape[1], ids, of_images=False)
