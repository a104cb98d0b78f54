"""The HTML pages. Each is one file that loads nothing, and in which users' text is escaped."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from runner.reports import charts, wording
from runner.reports.controls import without_controls

if TYPE_CHECKING:
    import jinja2


def render(page: str, **values: Any) -> str:
    return without_controls(_environment().get_template(f"{page}.html").render(values))


def link(target: Path | str, start: Path | str = ".") -> str:
    """From the folder `start`. The leading dot keeps a name with a colon from being read as a URL's scheme."""
    return f"./{quote(os.path.relpath(target, start), errors='surrogateescape')}"


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # which --help does not need

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    words = (wording.number, wording.percent, wording.error_percent, wording.score, wording.known, wording.moment)
    environment.filters |= {each.__name__: each for each in (*words, charts.sparkline, link)}
    return environment
