"""What every reader returns: stretches of text, each with the headings above it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

LONGEST_TITLE = 1000
"""In characters. A title is stored with every passage under it, so a longer heading is treated as ordinary text."""


@dataclass(frozen=True)
class Section:
    text: str
    headings: tuple[str, ...] = ()
    """The headings above it, outermost first."""
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Heading:
    level: int
    """0 for the document's title."""
    text: str


def by_heading(parts: Iterable[str | Heading], fields: Mapping[str, Any]) -> Iterator[Section]:
    above: dict[int, str] = {}  # by level
    texts: list[str] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif len(part.text) > LONGEST_TITLE:
            texts.append(part.text)
        else:
            yield Section("\n\n".join(texts), tuple(dict.fromkeys(above.values())), fields)
            texts = []
            above = {level: heading for level, heading in above.items() if level < part.level}
            if heading := " ".join(part.text.removesuffix("¶").split()):  # site generators add this link mark
                above[part.level] = heading
    yield Section("\n\n".join(texts), tuple(dict.fromkeys(above.values())), fields)


def table_row(cells: Iterable[str]) -> str:
    """Format a row as `| a | b |`. A row of empty cells gives ""."""
    line = " | ".join(" ".join(cell.split()) for cell in cells).rstrip(" |")
    return f"| {line} |" if line else ""


def is_exponent(superscript: str) -> bool:
    """A number in a superscript is written after `^`, or ten to the fourth would read as 104."""
    return bool(re.match(r"[-+−–]?\d", superscript))
