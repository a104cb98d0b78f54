"""Plain text for BERT: a corpus to make pretraining examples from, or one sentence whose [MASK]s are to be filled."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
from tokenizers import BertWordPieceTokenizer

from runner.data import DataRequest, Dataset
from runner.errors import InvalidInput, listing
from runner.step import Tensors
from runner.storage.files import download, open_text, read_text
from runner.tasks.bert_pretraining import as_example, text_spec, with_mask_weights

from .corpus import Corpus, Passage
from .text_files import find_texts, is_table
from .text_tables import TextTable

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
# BERT's recipe: this share of the tokens is predicted, of which most are hidden and half of the rest replaced.
PREDICTED, HIDDEN, REPLACED = 0.15, 0.8, 0.1


class BertText(Dataset):
    def __init__(
        self,
        request: DataRequest,
        path: str | None = None,
        text: str | None = None,
        vocab: str | None = None,
        column: str | None = None,
    ) -> None:
        self._spec = text_spec(request.inputs)
        self._seed = request.seed
        self._text = text
        if (path is None) == (text is None) or (text is not None and request.training):
            raise InvalidInput("data=text takes either data.path, a corpus, or in inference data.text, with a [MASK]")
        file = Path(vocab) if vocab else download(self._spec.vocabulary_source, "vocab.txt", "Name it with data.vocab")
        self.vocabulary = [line.strip(" \t") for line in read_text(file).rstrip("\n").split("\n")]
        self._ids = {word: number for number, word in enumerate(self.vocabulary)}
        if not self._ids.keys() >= set(SPECIAL) or len(self.vocabulary) > self._spec.vocabulary_size:
            raise InvalidInput(f"{file} must have {listing(SPECIAL)}, among at most {self._spec.vocabulary_size} lines")
        tokenizer = BertWordPieceTokenizer(self._ids)
        self.description = path or repr(text)
        self._name = Path(path or "").name
        if text is not None:
            self.batch_size, self.repeat_batch = 1, True
            self._passages = [[tokenizer.encode(text).ids]]
        else:
            self._read(request, Path(str(path)), column, tokenizer)

    def _read(self, request: DataRequest, path: Path, column: str | None, tokenizer: BertWordPieceTokenizer) -> None:
        def encode(document: Passage) -> list[list[list[int]]]:
            if document.messages:
                raise InvalidInput(f"{path} holds messages, which need a model with a chat template")
            lines = tokenizer.encode_batch(document.text.splitlines(), add_special_tokens=False)
            return _passages([line.ids for line in lines], self._spec.sequence_length - 3)

        _, files = find_texts(path, request.training, column)
        if not column and (plain := sorted(path.glob("[!.]*.txt"))):
            files = plain
        self._corpus = Corpus(request, lambda: _documents(files, column), encode, splits_texts=True)
        self._passages = self._corpus.examples
        if any(map(is_table, files)):
            self.description += f" ({column or 'text'})"

    def __len__(self) -> int:
        return len(self._passages)

    def shuffled(self, generator: np.random.RandomState) -> Iterator[int]:
        return self._corpus.shuffled(generator)

    def name(self, index: int) -> str:
        return self._text or f"{self._name}:{index}"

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
        block = self._corpus.block_of(index)
        if is_random := len(block) > 1 and generator.rand() < 0.5:
            other = self._passages[block[(index - block.start + generator.randint(1, len(block))) % len(block)]]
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


def _documents(files: Sequence[Path], column: str | None) -> Iterator[Passage]:
    """A row of a table is a document. In plain text, a blank line ends one."""
    for file in files:
        if is_table(file):
            yield from TextTable(file, column)
            continue
        with open_text(file) as lines:
            yield from (
                Passage("".join(run)) for is_blank, run in itertools.groupby(lines, str.isspace) if not is_blank
            )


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
