"""`mode.shapes`: the further shapes at which a job is compared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.errors import InvalidInput

LONGEST = 2**24


class Resize(NamedTuple):
    """One further shape. It differs from the job's own in one dimension."""

    dimension: str  # a field of Shapes
    lengths: tuple[int, ...]  # one or, for `size`, the height and the width

    def __str__(self) -> str:
        return f"{self.dimension} {'x'.join(map(str, self.lengths))}"


@dataclass(frozen=True)
class Shapes:
    """Each field holds one value or a list of them, as the user has given it."""

    batch: Any = None
    length: Any = None
    size: Any = None  # a value is one side of a square, or a pair of a height and a width

    def resizes(self) -> list[Resize]:
        found = []
        for dimension, given in vars(self).items():
            if given is not None:
                values = given if isinstance(given, (list, tuple, range)) else [given]
                found += [Resize(dimension, _lengths(dimension, value)) for value in values]
        return list(dict.fromkeys(found))


def _lengths(dimension: str, value: Any) -> tuple[int, ...]:
    count = 2 if dimension == "size" else 1
    lengths = tuple(value) if count == 2 and isinstance(value, (list, tuple)) else (value,) * count
    if len(lengths) != count or not all(type(each) is int and 0 < each <= LONGEST for each in lengths):
        pairs = ", or pairs of a height and a width" if count == 2 else ""
        raise InvalidInput(f"mode.shapes.{dimension} takes integers from 1 to {LONGEST:,}{pairs}, and not {value!r}")
    return lengths
