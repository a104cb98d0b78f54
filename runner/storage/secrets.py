"""Keeping passwords and tokens out of whatever is stored or shown."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator
from urllib.parse import unquote

MASK = "***"
# A device's options and variables often hold an SDK's credentials, so a hint anywhere in the name is enough.
_DEVICE_SECRET = re.compile(
    r"token(?!izer|s\b)|secret|passw|passphrase|credential|key|auth|cookie|licen[cs]e|(?<![a-z])(pat|pwd|pass|sig)\b",
    re.IGNORECASE,
)
# Stricter, for inherited environment variables: many of those have a harmless `KEY` or `AUTH` in their names.
_INHERITED_SECRET = re.compile("token(?!izer)|secret|passw|api_?key", re.IGNORECASE)
# Strictest, for any other name. Models have many tokens and keys, such as `pad_token_id`, so its end decides.
_SECRET = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|cookie|(?<![a-z])(auth|pat|pwd)"
    r"|(api|access|auth|licen[cs]e|private|secret)[_-]?key)$",
    re.IGNORECASE,
)
_MODELS_TOKEN = re.compile(
    r"(^|_)(pad|[be]os|eot|unk|sep|cls|class|reg|mask|start|end|stop|image|video|audio|special|first|last|next|per)"
    r"_token$",
    re.IGNORECASE,
)
_NAMED_LITERAL = re.compile(
    r"""\b(?P<name>\w+)['"\]]*\s*(:\s*str\s*)?[=:]\s*(?P<quote>['"])(?P<value>[^'"\\\n]+)(?P=quote)"""
)
_IN_URI = re.compile(
    r"(?<=://)[^/\s:@]*:(?P<password>[^/\s]+)(?=@)|(?<=://)(?P<token>[^/\s:@]+)(?=@)"
    r"|[?&;][\w.-]*(token|secret|passw|pwd|credential|key|sig)[\w.-]*=(?P<parameter>[^&;\s'\"]+)",
    re.IGNORECASE,
)
_API_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})\b")
SHORTEST_SEARCHED = 6  # a shorter value would match ordinary words and numbers; it is masked only next to its name


class Secrets:
    """The values that this process has seen and must not pass on."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._names: set[str] = set()

    def learn_from_process(self, arguments: Iterable[str] = ()) -> None:
        for name, value in os.environ.items():
            self._learn(value, whole=bool(_INHERITED_SECRET.search(name)))
        for key, _, value in (argument.lstrip("+").partition("=") for argument in arguments):
            for part in (value, *value.split(",")):  # a sweep may vary it
                self.learn({key: part.strip("'\"")})

    def learn(self, config: Any, key: str = "") -> None:
        """From a config, whose keys may be dotted."""
        if isinstance(config, dict):
            for name, value in config.items():
                self.learn(value, f"{key}.{name}".lstrip("."))
        elif isinstance(config, list):
            for item in config:
                self.learn(item, key)
        elif not _is_switch(config):
            self._learn(str(config), whole=is_secret(key))
            if is_secret(key):
                self._names.add(key.rpartition(".")[2])

    def scrub(self, text: str) -> str:
        text = self._without_values(text)
        for name in sorted(self._names):  # a copy, since another thread may learn more
            text = re.sub(rf"(\b{re.escape(name)}['\"]?(=|: ))\S+", rf"\1'{MASK}'", text)
        return text

    def scrub_code(self, source: str) -> str:
        """Python that still runs afterwards. A literal that is given a secret name is masked too."""

        def literal(match: re.Match[str]) -> str:
            if len(match["value"]) < SHORTEST_SEARCHED or not is_secret(match["name"]):
                return match[0]
            # A plain word is masked only here: elsewhere it may be a name in the code.
            self._learn(match["value"], whole=not re.fullmatch(r"[A-Za-z_]+", match["value"]))
            return match[0].replace(match["value"], MASK)

        return self._without_values(_NAMED_LITERAL.sub(literal, source))

    def masked(self, tree: Any, key: str = "") -> Any:
        """A config, or any other JSON."""
        if isinstance(tree, dict):
            return {name: self.masked(value, f"{key}.{name}".lstrip(".")) for name, value in tree.items()}
        if is_secret(key) and not _is_switch(tree):
            return MASK
        if isinstance(tree, list):
            return [self.masked(item, key) for item in tree]
        return self.scrub(tree) if isinstance(tree, str) else tree

    def public(self, keys: dict[str, Any], group: str) -> dict[str, Any]:
        """A group's keys without those that hold a secret, for a file whose keys are applied again."""
        kept = {}
        for name, value in keys.items():
            key = f"{group}.{name}"
            if isinstance(value, dict):
                kept[name] = self.public(value, key)
            elif self.masked(value, key) == value:
                kept[name] = value
        return kept

    def _without_values(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = re.sub(r"\s+".join(map(re.escape, value.split(" "))), MASK, text)  # YAML folds lines at spaces
        return _API_TOKEN.sub(MASK, _IN_URI.sub(_without_secret, text))

    def _learn(self, text: str, *, whole: bool) -> None:
        found = [text] if whole else []
        found += [match[str(match.lastgroup)] for match in _IN_URI.finditer(text) if match.lastgroup != "token"]
        self._values.update(x for value in found for x in _spellings(value) if len(x) >= SHORTEST_SEARCHED)


def is_secret(key: str) -> bool:
    """By a dotted key of the config. All that lies under a secret name counts too."""
    if key.startswith("device.") and _DEVICE_SECRET.search(key):
        return True
    return any(_SECRET.search(name) and not _MODELS_TOKEN.search(name) for name in key.split("."))


def _is_switch(value: object) -> bool:
    """Such as `token=true`, which is no secret under any name."""
    return str(value).lower() in ("true", "false", "none", "null")


def _spellings(value: str) -> set[str]:
    """As it is, decoded from a URI, and quoted in JSON, in YAML and in an override."""
    value = " ".join(value.split())
    return {value, unquote(value), json.dumps(value)[1:-1], value.replace("'", "''"), value.replace("'", "\\'")}


def _without_secret(match: re.Match[str]) -> str:
    return match[0][: match.start(str(match.lastgroup)) - match.start()] + MASK


SECRETS = Secrets()


@contextlib.contextmanager
def library_logs_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(_Scrubbing())
    logging.captureWarnings(True)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


class _Scrubbing(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return SECRETS.scrub(super().format(record))
