"""A document file as sections: stretches of text, each with the headings above it."""

from __future__ import annotations

import importlib.util
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftwork import Record, Source, UserError, first_line


@dataclass(frozen=True)
class Section:
    text: str
    headings: tuple[str, ...] = ()
    """From the outermost to its own."""
    fields: dict[str, Any] = field(default_factory=dict)


def _plain(source: Source, path: Path) -> Iterator[Section]:
    yield Section(source.text(path))


def _markdown(source: Source, path: Path) -> Iterator[Section]:
    import yaml

    text, fields = source.text(path), {}
    if front := re.match(r"---[ \t]*\n(\w[\w -]*:.*?)\n---[ \t]*(\n|$)", text, re.DOTALL):
        try:
            fields = dict(Record(yaml.load(front[1], yaml.BaseLoader)))  # this loader leaves every value text
            text = text[front.end() :]
        except (yaml.YAMLError, AttributeError):
            source.warn(f"{path}:1: its front matter is no valid YAML, and is read as text.")
    title = fields.pop("title") if isinstance(fields.get("title"), str) else ""
    return _by_heading(text, title, fields)


def _html(source: Source, path: Path) -> Iterator[Section]:
    from bs4 import UnicodeDammit

    page = UnicodeDammit(path.read_bytes(), is_html=True)
    is_as_declared = page.original_encoding == page.declared_html_encoding  # else it has guessed, and would not say so
    return _from_html((is_as_declared and page.unicode_markup) or source.text(path))


def _word(source: Source, path: Path) -> Iterator[Section]:
    _require("mammoth", "Word")
    import mammoth

    with path.open("rb") as file:
        try:
            page = mammoth.convert_to_html(file, style_map="p.Title => h1:fresh", convert_image=lambda image: [])
        except Exception as error:  # a damaged archive can fail anywhere in the library
            cause = f"this is no readable Word file ({first_line(error)}). Save it again as .docx, without a password."
            raise UserError(cause) from error
    return _from_html(page.value)


def _pdf(source: Source, path: Path) -> Iterator[Section]:
    _require("pypdf", "PDF")
    import pypdf

    library_log = logging.getLogger("pypdf")  # it reports each flaw that it has got past
    library_log.addHandler(silence := logging.NullHandler())
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(path).pages]
    except Exception as error:  # likewise
        cause = f"this is no readable PDF ({first_line(error)}). Save it again, without a password."
        raise UserError(cause) from error
    finally:
        library_log.removeHandler(silence)
    blank = [str(number) for number, text in enumerate(pages, start=1) if not text.strip()]
    if len(blank) == len(pages):
        raise UserError("this PDF holds no text; it may be a scan. Run OCR on it (ocrmypdf does), or move it away.")
    if blank:
        source.warn(f"{path}: no text on page {', '.join(blank)}. If that is a scan, run OCR on the file.")
    for number, text in enumerate(pages, start=1):
        # A font's table may map glyphs to halves of a character, which no tokenizer takes.
        yield Section(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), fields={"page": number})


READERS: dict[str, Callable[[Source, Path], Iterator[Section]]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), _markdown),
    **dict.fromkeys((".txt", ".text", ".rst"), _plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
    ".pdf": _pdf,
    ".docx": _word,
}
"""By suffix."""


class MissingExtra(UserError):
    """Said once, and not for each file."""


def _require(module: str, kind: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtra(f"{kind} files need an extra. Run `pip install 'graftwork-retrieval[documents]'`.")


def _from_html(markup: str) -> Iterator[Section]:
    import bs4
    import markdownify

    page = bs4.BeautifulSoup(markup, "html.parser")
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for unseen in page(["title", "script", "style", "template", "svg"]):
        unseen.extract()
    converter = markdownify.MarkdownConverter(
        heading_style="atx",
        strip=["a", "img", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    return _by_heading(converter.convert_soup(page), title, {})


def _by_heading(markdown: str, title: str, fields: dict[str, Any]) -> Iterator[Section]:
    from markdown_it import MarkdownIt

    lines, start = markdown.split("\n"), 0
    above = {0: title} if title else {}  # by level
    tokens = MarkdownIt().disable("inline").parse(markdown)
    for token, content in itertools.pairwise(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            yield Section("\n".join(lines[start : token.map[0]]), tuple(dict.fromkeys(above.values())), fields)
            level, start = int(token.tag[1]), token.map[1]
            above = {outer: heading for outer, heading in above.items() if outer < level}
            if heading := " ".join(content.content.removesuffix("¶").split()):  # generators add a link mark
                above[level] = heading
    yield Section("\n".join(lines[start:]), tuple(dict.fromkeys(above.values())), fields)
