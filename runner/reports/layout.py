"""Fitting text into a terminal's width. Lines break only at spaces, so that a name can be read, copied and found."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from runner.reports.controls import without_controls

GAP = 3  # between columns


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """A word that is longer than `width` gets a line of its own."""
    wrapper = textwrap.TextWrapper(max(width, 1), indent, indent, break_long_words=False, break_on_hyphens=False)
    return [part for line in without_controls(text).split("\n") for part in wrapper.wrap(line) or [""]]


class Table:
    """rich's own table cuts words in a narrow column. If even the words do not fit, this one lists each row."""

    def __init__(self, *header: str) -> None:
        self._rows = [[Text(without_controls(title), "bold") for title in header]]

    def add_row(self, *cells: str | Text, style: str = "") -> None:
        filled = [*cells, *[""] * (len(self._rows[0]) - len(cells))]
        self._rows.append([cell if isinstance(cell, Text) else Text(without_controls(cell), style) for cell in filled])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        if not (widths := self._widths(options.max_width)):
            yield from self._as_list(options.max_width)
            return
        yield from _lines(self._rows[0], widths)
        yield Text("─" * (sum(widths) + GAP * (len(widths) - 1)))
        for row in self._rows[1:]:
            yield from _lines(row, widths)

    def _widths(self, room: int) -> list[int] | None:
        """The widest column that can give way does so first."""
        columns = ["\n".join(cell.plain.expandtabs() for cell in column) for column in zip(*self._rows, strict=True)]
        least = [max(map(cell_len, column.split()), default=0) for column in columns]
        widths = [max(map(cell_len, column.split("\n"))) for column in columns]
        room -= GAP * (len(columns) - 1)
        if sum(least) > room:
            return None
        widths = [min(width, room) for width in widths]
        while sum(widths) > room:
            widths[max(range(len(widths)), key=lambda at: (widths[at] > least[at], widths[at]))] -= 1
        return widths

    def _as_list(self, room: int) -> Iterator[Text]:
        titles = [" ".join(title.plain.split()) for title in self._rows[0]]
        for first, *others in self._rows[1:]:
            if first:
                yield Text("\n".join(wrapped(first.plain, room)), "bold")
            for title, cell in zip(titles[1:], others, strict=True):
                if cell:
                    yield Text("\n".join(wrapped(f"{title}: {cell.plain}", room, indent="  ")), cell.style)


def _lines(row: Sequence[Text], widths: Sequence[int]) -> Iterator[Text]:
    cells = [wrapped(cell.plain, width) for cell, width in zip(row, widths, strict=True)]
    for parts in itertools.zip_longest(*cells, fillvalue=""):
        line = Text()
        for part, cell, width in zip(parts, row, widths, strict=True):
            line.append(part, cell.style)
            line.append(" " * (width + GAP - cell_len(part)))
        line.rstrip()
        yield line
