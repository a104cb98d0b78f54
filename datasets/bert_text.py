"""Plain text for BERT: a corpus to make pretraining examples from, or one sentence whose [MASK]s are to be filled."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import numpy as np
from tokenizers import BertWordPieceTokenizer

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput, listing
from runner.step import Tensors
from runner.storage.files import download, read_text
from runner.tasks.bert_pretraining import as_example, text_spec, with_mask_weights

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
# BERT's recipe: this share of the tokens is predicted, of which most are hidden and half of the rest replaced.
PREDICTED, HIDDEN, REPLACED = 0.15, 0.8, 0.1


class BertText(Dataset):
    def __init__(
        self, request: DataRequest, path: str | None = None, text: str | None = None, vocab: str | None = None
    ) -> None:
        self._spec, self._seed, self._text = text_spec(request.inputs), request.seed, text
        if (path is None) == (text is None) or (text is not None and request.training):
            raise InvalidInput("data=text takes either data.path, a corpus, or in inference data.text, with a [MASK]")
        file = Path(vocab) if vocab else download(self._spec.vocabulary_source, "vocab.txt", "Name it with data.vocab")
        self.vocabulary = [line.strip(" \t") for line in read_text(file).rstrip("\n").split("\n")]
        self._ids = {word: number for number, word in enumerate(self.vocabulary)}
        if not self._ids.keys() >= set(SPECIAL) or len(self.vocabulary) > self._spec.vocabulary_size:
            raise InvalidInput(f"{file} must have {listing(SPECIAL)}, among at most {self._spec.vocabulary_size} lines")
        tokenizer = BertWordPieceTokenizer(self._ids)
        self.description = path or repr(text)
        if text is not None:
            self.batch_size, self.repeat_batch = 1, True
            self._passages = [[tokenizer.encode(text).ids]]
        else:
            room = self._spec.sequence_length - 3
            documents = (tokenizer.encode_batch(each, add_special_tokens=False) for each in _documents(Path(str(path))))
            self._passages = [p for lines in documents for p in _passages([line.ids for line in lines], room)]

    def __len__(self) -> int:
        return len(self._passages)

    def name(self, index: int) -> str:
        return self._text or f"{Path(self.description).name}:{index}"

    def example(self, index: int) -> Tensors:
        features = self._to_fill() if self._text is not None else self._to_learn_from(index)
        return as_example({**features, "input_mask": [1] * len(features["input_ids"])}, self._spec)

    def batch(self, indices: Sequence[int]) -> Tensors:
        return with_mask_weights(super().batch(indices))

    def _to_fill(self) -> dict[str, list[int]]:
        [[tokens]], spec = self._passages, self._spec
        positions = [at for at, token in enumerate(tokens) if token == self._ids["[MASK]"]]
        if len(tokens) > spec.sequence_length:
            raise InvalidInput(f"data.text has {len(tokens)} tokens, but model.sequence_length={spec.sequence_length}")
        if not 0 < len(positions) <= spec.mask_tokens:
            raise InvalidInput(f"data.text has {len(positions)} of [MASK], but needs 1 to {spec.mask_tokens}")
        unknown: dict[str, list[int]] = {"segment_ids": [], "masked_lm_ids": [], "next_sentence_labels": []}
        return {"input_ids": tokens, "masked_lm_positions": positions, **unknown}

    def _to_learn_from(self, index: int) -> dict[str, list[int]]:
        generator = np.random.RandomState([self._seed, index])
        first, second = _halves(self._passages[index], generator)
        if is_random := len(self) > 1 and generator.rand() < 0.5:
            other = self._passages[(index + generator.randint(1, len(self))) % len(self)]
            second = _halves(other, generator)[1][: self._spec.sequence_length - 3 - len(first)]
        tokens = [self._ids["[CLS]"], *first, self._ids["[SEP]"], *second, self._ids["[SEP]"]]
        words = [at for at in range(1, len(tokens) - 1) if at != len(first) + 1]
        count = min(self._spec.mask_tokens, max(1, round(PREDICTED * len(tokens))), len(words))
        positions = sorted(generator.choice(words, count, replace=False).tolist())
        answers = [tokens[at] for at in positions]
        for at, draw in zip(positions, generator.rand(count)):
            if draw < HIDDEN + REPLACED:
                tokens[at] = self._ids["[MASK]"] if draw < HIDDEN else generator.randint(len(self.vocabulary))
        return {
            "input_ids": tokens,
            "segment_ids": [0] * (len(first) + 2) + [1] * (len(second) + 1),
            "masked_lm_positions": positions,
            "masked_lm_ids": answers,
            "next_sentence_labels": [int(is_random)],
        }


def _documents(path: Path) -> list[list[str]]:
    """A blank line ends a document."""
    files = sorted(path.glob("[!.]*.txt")) if path.is_dir() else [path]
    return [part.splitlines() for file in files for part in re.split(r"\n\s*\n", read_text(file)) if part.strip()]


def _passages(sentences: list[list[int]], room: int) -> list[list[list[int]]]:
    """Runs of a document's sentences that fill `room` tokens. A longer sentence is cut up."""
    passages: list[list[list[int]]] = [[]]
    for piece in (sentence[at : at + room] for sentence in sentences for at in range(0, len(sentence), room)):
        if sum(map(len, passages[-1])) + len(piece) > room:
            passages.append([])
        passages[-1].append(piece)
    return [passage for passage in passages if sum(map(len, passage)) > 1]


def _halves(passage: list[list[int]], generator: np.random.RandomState) -> tuple[list[int], list[int]]:
    """Split between two sentences or, if there is only one, within it."""
    tokens = [token for sentence in passage for token in sentence]
    ends = np.cumsum([len(sentence) for sentence in passage])[:-1]
    at = int(generator.choice(ends)) if len(ends) else generator.randint(1, len(tokens))
    return tokens[:at], tokens[at:]
