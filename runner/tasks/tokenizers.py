"""From text to tokens and back: with a model's own tokenizer, or byte by byte for a model that has none."""

from __future__ import annotations

import re
from typing import Any, Sequence

from runner.errors import InvalidInput, raising
from runner.host.imports import import_transformers
from runner.model import TokenSpec


class Conversation(str):
    """The text that a chat template has written, which holds its special tokens already."""


class ByteTokenizer:
    MASK = "[MASK]"

    def __init__(self, spec: TokenSpec) -> None:
        self._size = spec.vocabulary_size
        self.pad_id = spec.pad_id or 0
        self.mask_id: int | None = min(256, self._size - 1)
        self.special_ids = {self.pad_id}

    def encode(self, text: str, *, limit: int | None = None, as_target: bool = False) -> list[int]:
        parts = re.split(f"({re.escape(self.MASK)})", text)
        codes = [code for part in parts for code in ([self.mask_id or 0] if part == self.MASK else part.encode())]
        return [code % self._size for code in codes[:limit]]

    def conversation(self, messages: list[dict[str, Any]], *, is_prompt: bool) -> Conversation:
        raise InvalidInput("messages need a chat template, and a model type or a shrunken model has no tokenizer")

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (bytes([each]) if each < 256 else b"<%d>" % each for each in ids)
        return b"".join(pieces).decode(errors="backslashreplace")


class OwnTokenizer:
    def __init__(self, spec: TokenSpec) -> None:
        auto = import_transformers().AutoTokenizer
        with raising(InvalidInput, f"cannot read the tokenizer of {spec.source}"):
            self._own = own = auto.from_pretrained(spec.source, trust_remote_code=spec.trust_remote_code)
        self.pad_id = next((each for each in (spec.pad_id, own.pad_token_id, own.eos_token_id) if each is not None), 0)
        self.mask_id: int | None = own.mask_token_id
        self.special_ids = set(own.all_special_ids)

    def encode(self, text: str, *, limit: int | None = None, as_target: bool = False) -> list[int]:
        """With the special tokens, which a text that is cut to `limit` keeps. [MASK] stands for any mask token."""
        options = {"add_special_tokens": not isinstance(text, Conversation), "verbose": False}
        if self.mask_id is not None:
            text = text.replace(ByteTokenizer.MASK, self._own.mask_token)
        given = {"text_target" if as_target else "text": text}
        return list(self._own(**given, truncation=bool(limit), max_length=limit, **options)["input_ids"])

    def conversation(self, messages: list[dict[str, Any]], *, is_prompt: bool) -> Conversation:
        if not self._own.chat_template:
            raise InvalidInput(f"messages need a chat template, and the tokenizer of {self._own.name_or_path} has none")
        with raising(InvalidInput, f"the chat template refuses the messages {messages!r:.100}"):
            text = self._own.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
        return Conversation(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._own.decode(list(ids)))


class Vocabulary(Sequence[str]):
    """Each token as text. It is decoded when it is asked for, since there can be 250,000."""

    def __init__(self, tokenizer: ByteTokenizer | OwnTokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return repr(self._tokenizer.decode([range(self._size)[index]]))  # which shows spaces and line breaks
