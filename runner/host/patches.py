"""The names that some code replaces in other modules, classes and registries. They can be put in and taken out again.

A name counts if it was there before and now gives another object. A new name stays, since imports add them all the
time, unless it stands beside a patch. There it may be the mark of a function that patches only once.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import sys
from collections.abc import MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Iterable, Iterator, Sequence
from unittest import mock

from runner.host.imports import is_standard

_ABSENT = object()  # in place of the value of a name that its owner lacks, or only inherits
_CODE = (ModuleType, property, classmethod, staticmethod)  # beside all that can be called
_FLAGS = (bool, int, float, str)


@dataclass
class _Patch:
    owner: Any  # a class or a mapping
    name: Any
    spare: Any  # the value that is not in force

    def swap(self) -> None:
        value, self.spare = self.spare, _entries(self.owner).get(self.name, _ABSENT)
        if not isinstance(self.owner, type):
            if value is _ABSENT:
                del self.owner[self.name]
            else:
                self.owner[self.name] = value
        elif value is _ABSENT:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


class Patches:
    def __init__(self, patches: Sequence[_Patch] = ()) -> None:
        self._patches, self._is_applied = patches, False

    def __len__(self) -> int:
        return len(self._patches)

    def __add__(self, later: Patches) -> Patches:
        """Neither may be applied."""
        replaced = {(id(each.owner), each.name) for each in later._patches}
        return Patches(
            [*(each for each in self._patches if (id(each.owner), each.name) not in replaced), *later._patches]
        )

    def repeat(self) -> None:
        """Puts them in for good, as if the code that made them had run again."""
        for patch in self._patches:
            dataclasses.replace(patch).swap()

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._is_applied or not self._patches:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self._is_applied = not self._is_applied
        for patch in self._patches:
            patch.swap()


class Recorder:
    """At the end of the block it takes out all that the block has patched, and keeps that as `patches`."""

    def __init__(self, classes: Iterable[type] = ()) -> None:
        """`classes` are watched even if no module names them."""
        self.patches = Patches()
        self._modules: set[str] = set()
        self._before: dict[int, tuple[Any, dict[Any, Any], bool]] = {}  # by id: the owner, its entries, `has_flags`
        self._importing = mock.patch.object(builtins, "__import__", functools.partial(self._import, __import__))
        for each in classes:
            self._watch_class(each)

    def __enter__(self) -> Recorder:
        self.watch_new_modules()
        self._importing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._importing.stop()
        found = [patch for watched in self._before.values() for patch in _changes(*watched)]
        for patch in found:
            patch.swap()
        self.patches, self._before = Patches(found), {}

    def watch_new_modules(self) -> None:
        """Not while one is being imported, since a library may replace its own names as it sets itself up."""
        new = {name: sys.modules[name] for name in sys.modules.keys() - self._modules}
        namespaces = {name: vars(each) for name, each in new.items() if issubclass(type(each), ModuleType)}
        if self._modules and any(getattr(each.get("__spec__"), "_initializing", 0) for each in namespaces.values()):
            return
        self._modules.update(new)
        for name, namespace in namespaces.items():
            self._watch(namespace, _has_flags(name))

    def _import(self, plain_import: Any, *arguments: Any, **keywords: Any) -> Any:
        count, module = len(sys.modules), plain_import(*arguments, **keywords)
        if len(sys.modules) != count:
            self.watch_new_modules()
        return module

    def _watch_class(self, kind: type) -> None:
        for each in kind.__mro__:
            self._watch(each, _has_flags(str(vars(each).get("__module__", "builtins"))))

    def _watch(self, owner: Any, has_flags: bool, *, is_registry: bool = False) -> None:
        if id(owner) in self._before:
            return
        entries = _entries(owner)
        self._before[id(owner)] = owner, entries, has_flags and not is_registry
        for value in () if is_registry else entries.values():
            if issubclass(type(value), type):  # `isinstance` would wake a lazy object
                if id(value) not in self._before:
                    self._watch_class(value)
            elif has_flags and _is_registry(type(value)):
                self._watch(value, has_flags, is_registry=True)


@functools.lru_cache(None)
def _has_flags(module: str) -> bool:
    """In these, only code can be patched. Their other names hold counters and state that both sides must share."""
    return not (module.partition(".")[0] in ("torch", "runner") or is_standard(module))


def _is_registry(kind: type) -> bool:
    return dict in kind.__mro__ or MutableMapping in kind.__mro__


def _entries(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, type):
        return dict(vars(owner))
    if isinstance(owner, dict):
        return dict(dict.items(owner))  # a subclass may load what it is asked for
    with suppress(Exception):
        return dict(owner)
    return {}


def _changes(owner: Any, before: dict[Any, Any], has_flags: bool) -> list[_Patch]:
    patches, added = [], []
    bases = owner.__mro__[1:] if isinstance(owner, type) else ()
    for name, new in _entries(owner).items():
        if (old := before.get(name, _ABSENT)) is new:
            continue
        replaced = next((vars(base)[name] for base in bases if name in vars(base)), old) if old is _ABSENT else old
        if replaced is _ABSENT:
            added.append((name, new))
        elif _is_code(replaced) or (has_flags and (_is_code(new) or type(new) in _FLAGS)):
            patches.append(_Patch(owner, name, old))
    marks = [name for name, new in added if new is True or any(_unbound(each.spare) is new for each in patches)]
    return [*patches, *(_Patch(owner, name, _ABSENT) for name in marks)] if patches else []


def _unbound(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod) else value


def _is_code(value: Any) -> bool:
    return callable(value) or issubclass(type(value), _CODE)
