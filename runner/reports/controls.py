"""Control characters, with which a compiler's message or a tag could rewrite a terminal or break a file."""

import re

from runner.errors import printable

COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")  # XML forbids the last two


def without_controls(text: str) -> str:
    """Colours are dropped, and any other control character is spelled out. Tabs and line breaks stay."""
    uncoloured = COLOUR.sub("", text).replace("\r\n", "\n")
    return printable(CONTROL.sub(lambda found: ascii(found[0])[1:-1], uncoloured))
