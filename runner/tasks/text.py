"""What the tasks share whose network is a transformers model that reads or writes text."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data import Feed
from runner.model import InputSpec
from runner.step import Step, Tensors
from runner.tasks.base import Classes, ScoredRow, Scorer, Task
from runner.tasks.tokenizers import ByteTokenizer, OwnTokenizer, Vocabulary

NO_LABEL = -100  # which cross_entropy ignores


class Encoded(NamedTuple):
    """One example, before it is padded."""

    tokens: list[int]
    target: Sequence[int] = ()  # of sequence to sequence
    was_cut: bool = False  # its end did not fit


class TextTask(Task):
    root, adds_loss = "network", True
    synthetic_description = "random tokens"
    has_classes = False  # its texts have labels
    takes_pairs = False  # of a source and a target, in `encode_pair`
    splits_texts = False  # a long text gives several examples, and is not cut
    sample_texts: Sequence[str] = (
        "Paris is the capital of France.",
        "What a wonderful little film!",
        "The soup was cold and bland.",
        "She plays the piano very well.",
        "The train leaves at six today.",
        "I will never go there again.",
        "Water boils when it gets hot.",
        "We loved every minute of it.",
    )

    def __init__(self, inputs: InputSpec) -> None:
        super().__init__(inputs)
        assert inputs.tokens
        self.spec = inputs.tokens

    @functools.cached_property
    def tokenizer(self) -> ByteTokenizer | OwnTokenizer:
        return OwnTokenizer(self.spec) if self.spec.source else ByteTokenizer(self.spec)

    def encode(self, text: str) -> list[Encoded]:
        """The examples that one text gives."""
        tokens, was_cut = self.fitted(text)
        return [Encoded(tokens, was_cut=was_cut)] if tokens else []

    def conversation(self, messages: list[dict[str, Any]]) -> str:
        """As the model's chat template writes it. A prompt ends where the assistant's last answer begins."""
        is_prompt = bool(self.spec.new_tokens)
        if is_prompt and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return self.tokenizer.conversation(messages, is_prompt=is_prompt)

    def example(self, encoded: Encoded, generator: np.random.RandomState) -> Tensors:
        tokens = encoded.tokens
        return {"input_ids": self.padded(tokens), "attention_mask": self.padded([1] * len(tokens), 0)}

    def synthetic_example(self, generator: np.random.RandomState) -> Tensors:
        longest = self.spec.sequence_length
        lengths = np.maximum(longest - 1 - generator.randint(max(longest // 4, 1), size=2), min(longest, 2))
        tokens, target = (generator.randint(self.spec.vocabulary_size, size=n).tolist() for n in lengths)
        return self.example(Encoded(tokens, target), generator)

    def full_example(self, generator: np.random.RandomState) -> Tensors:
        tokens, target = generator.randint(self.spec.vocabulary_size, size=(2, self.spec.sequence_length)).tolist()
        return self.example(Encoded(tokens, target), generator)

    def at_length(self, length: int) -> Task:
        tokens = dataclasses.replace(self.spec, sequence_length=length)
        return type(self)(dataclasses.replace(self.inputs, tokens=tokens))

    def fitted(self, text: str, *, as_target: bool = False) -> tuple[list[int], bool]:
        """The tokens that fit into the sequence, and whether there were more."""
        tokens, limit = self.tokenizer.encode(text, as_target=as_target), self.spec.sequence_length
        if len(tokens) <= limit:
            return tokens, False
        return self.tokenizer.encode(text, limit=limit, as_target=as_target), True

    def padded(self, tokens: Sequence[int], fill: int | None = None) -> Tensor:
        padding = [self.tokenizer.pad_id if fill is None else fill] * (self.spec.sequence_length - len(tokens))
        return torch.tensor([*tokens, *padding])


class TokenPredictor(nn.Module):
    """In training it returns the loss, and otherwise `logits` with a row for each position of each example."""

    def __init__(self, network: nn.Module, clears_padding: bool = False) -> None:
        super().__init__()
        self.network, self.clears_padding = network, clears_padding

    def forward(self, labels: Tensor, label_weights: Tensor, **inputs: Tensor) -> Tensors:
        logits = self.network(**inputs).logits.flatten(0, 1)
        if not self.training:
            return {"logits": logits * inputs["attention_mask"].reshape(-1, 1) if self.clears_padding else logits}
        losses = functional.cross_entropy(logits.float(), labels.flatten(), reduction="none")
        return {"loss": (losses * label_weights.flatten()).mean()}


class TokenPrediction(TextTask):
    """Its examples have `labels`: for each position, the token to predict there."""

    def wrap(self, network: nn.Module) -> nn.Module:
        return TokenPredictor(network)

    def for_transform(self, step: Step) -> Step:
        """Kernels for attention differ in what they leave at padded positions."""
        has_decoder_inputs = "decoder_input_ids" in step.sample  # whose logits the mask is not about
        return dataclasses.replace(step, module=TokenPredictor(step.model, clears_padding=not has_decoder_inputs))

    def shown_positions(self, example: Tensors) -> list[int]:
        """Those that get a top-5."""
        raise NotImplementedError

    def scorer(self, feed: Feed) -> Scorer:
        return TokenScorer(feed, self)

    def finish_batch(self, batch: Tensors) -> Tensors:
        return {**batch, "label_weights": mean_weights(batch["labels"] != NO_LABEL)}

    def shown_classes(self, feed: Feed, head: Classes | None) -> Classes | None:
        return None if feed.training else Classes.named(Vocabulary(self.tokenizer, self.spec.vocabulary_size))

    def has_targets(self, feed: Feed, sample: Tensors) -> bool:
        return bool((sample["labels"] != NO_LABEL).any())


class TokenScorer(Scorer):
    """The metrics are means over all tokens with a label, not only over those that are shown."""

    reads_batch = True

    def __init__(self, feed: Feed, task: TokenPrediction) -> None:
        super().__init__(feed)
        self._task, self._count = task, 0
        self._sums = {"top1_accuracy": 0.0, "top5_accuracy": 0.0, "loss": 0.0}

    def rows(self, batch: Tensors, outputs: Tensors, indices: Sequence[int]) -> list[ScoredRow]:
        rows, length = [], batch["labels"].shape[1]
        for row, index in enumerate(indices):
            labels, name = batch["labels"][row], self.feed.dataset.name(index)
            logits, has_label = outputs["logits"][row * length : (row + 1) * length], labels != NO_LABEL
            self._add(logits[has_label].float(), labels[has_label])
            positions = self._task.shown_positions({key: x[row] for key, x in batch.items()})
            for position in positions:
                target = None if labels[position] == NO_LABEL else int(labels[position])
                rows.append(ScoredRow(row * length + position, f"{name} (token {position})", target))
        return rows

    def metrics(self, of_rows: dict[str, float]) -> dict[str, float]:
        return {name: total / self._count for name, total in self._sums.items()} if self._count else {}

    def _add(self, logits: Tensor, labels: Tensor) -> None:
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        self._count += len(labels)
        self._sums["top1_accuracy"] += int(hits[:, 0].sum())
        self._sums["top5_accuracy"] += int(hits.sum())
        self._sums["loss"] += float(functional.cross_entropy(logits, labels, reduction="sum"))


def mean_weights(used: Tensor) -> Tensor:
    """Weights that turn the mean over all positions into the mean over the used ones.

    They are made for the whole batch, so that its micro-batches add up to it however many each of them uses.
    """
    return used.float() * used.numel() / used.sum().clamp(min=1)
