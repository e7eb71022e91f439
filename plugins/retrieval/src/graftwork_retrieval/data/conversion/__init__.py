"""Read a document file as sections: stretches of visible text, each with the headings above it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from graftwork import Source
from graftwork_retrieval.data.conversion.html import read_html
from graftwork_retrieval.data.conversion.markdown import read_markdown
from graftwork_retrieval.data.conversion.pdf import read_pdf
from graftwork_retrieval.data.conversion.sections import Section
from graftwork_retrieval.data.conversion.word import read_word

__all__ = ["READERS", "Section"]

_RST_COMMENT = re.compile(r"^( *+)\.\.(?: (?![\[_|]|\S+ ?::).*)?(?:\n++\1 .*)*+$", re.MULTILINE)
"""A comment: two dots that do not start a directive, footnote, link target or substitution, and the lines indented
below.
"""


def _read_plain_text(source: Source, path: Path) -> Iterator[Section]:
    yield Section(source.text(path))


def _read_rst(source: Source, path: Path) -> Iterator[Section]:
    yield Section(_RST_COMMENT.sub("", source.text(path)))


READERS: dict[str, Callable[[Source, Path], Iterator[Section]]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), read_markdown),
    **dict.fromkeys((".txt", ".text"), _read_plain_text),
    ".rst": _read_rst,
    **dict.fromkeys((".html", ".htm", ".xhtml"), read_html),
    ".pdf": read_pdf,
    ".docx": read_word,
}
"""The reader for each file suffix. A reader raises `UserError` for a file that it cannot read."""
