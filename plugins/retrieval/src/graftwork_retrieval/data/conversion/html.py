"""HTML, read by turbohtml, which parses it as a browser does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork import Source, UserError
from graftwork_retrieval.data.conversion.html_styles import remove_hidden
from graftwork_retrieval.data.conversion.sections import Heading, Section, by_heading, is_exponent, table_row

if TYPE_CHECKING:
    from turbohtml import Document, Element, Markdown

VERBATIM = "graftwork-markdown"
"""An element whose text is Markdown already, and is passed through unchanged."""
MAX_ADDED_CELLS = 1_000_000
"""How many cells `colspan`, `rowspan` and short rows may add to the tables of one page."""

_AROUND_THE_CONTENT = (
    "nav, [role=navigation], [role=contentinfo], "
    "footer:not(:is(main, [role=main], article, section, blockquote, figure) footer)"
)
_NOT_IN_DATA_TABLES = f"h1, h2, h3, h4, h5, h6, pre, table, {VERBATIM}"
_NEEDS_SPACES_AROUND = "button, label, option, textarea, rt, mfrac > *"
_MARK = "\ufdd0"
"""Surrounds a heading in the converted text. Unicode reserves it for a program's own use."""
_HEADING = re.compile(rf"(?:^[ >\d.-]*+)?{_MARK}([1-6])([^{_MARK}]*+){_MARK}", re.MULTILINE)


def read_html(source: Source, path: Path) -> Iterator[Section]:
    import turbohtml

    page = turbohtml.parse(path.read_bytes(), positions=False)
    # UTF-8 is often declared wrongly, and the parser would replace the bad bytes without a message.
    is_declared = page.encoding_confidence == "certain" and page.encoding != "UTF-8"
    if path.suffix.lower() == ".xhtml":
        page = turbohtml.parse(with_end_tags(source.text(path)), positions=False)
    elif not is_declared:
        page = turbohtml.parse(source.text(path), positions=False)
    title_element = page.select_one("title:not(svg title)")
    title = Heading(0, title_element.text if title_element else "")
    remove_hidden(page)
    page.remove(_AROUND_THE_CONTENT)
    if any(main.text.strip() for main in page.select("main, [role=main]")):
        page.prune("main, [role=main], h1")
    first, *rest = _HEADING.split(_to_markdown(page, mark_headings=True))
    parts: list[str | Heading] = [title, first]
    for level, heading, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [Heading(int(level), heading), text]
    return by_heading(parts, {})


def visible_markdown(markup: str) -> str:
    """Convert the HTML in a Markdown file to Markdown, without the parts that a browser would hide."""
    import turbohtml

    page = turbohtml.parse(with_end_tags(markup), positions=False)
    remove_hidden(page)
    return _to_markdown(page, mark_headings=False)


def with_end_tags(markup: str) -> str:
    """Expand self-closing tags. XHTML and MDX allow `<script/>`, which in HTML would swallow the rest of the page."""
    return re.sub(r"<(?!br\b)([\w:.-]++)([^<>]*)/>", r"<\1\2></\1>", markup)


def _to_markdown(page: Document, mark_headings: bool) -> str:
    from turbohtml import Text

    for element in page.select("sup, msup > :nth-child(2)"):
        if is_exponent(element.text):
            element.insert(0, Text("^"))
    for element in page.select(_NEEDS_SPACES_AROUND):
        element.insert_before(Text(" "))
        element.insert_after(Text(" "))
    cells_left = MAX_ADDED_CELLS + len(page.select("td, th"))
    tables = page.select("table")
    is_layout = [table.select_one(_NOT_IN_DATA_TABLES) is not None for table in tables]
    for table, is_for_layout in reversed(list(zip(tables, is_layout, strict=True))):  # inner tables first
        if is_for_layout:
            _replace_with_blocks(table)
        else:
            cells_left -= _replace_with_lines(table, cells_left)
    return page.to_markdown(_options(mark_headings))


def _replace_with_blocks(table: Element) -> None:
    from turbohtml import Element

    for cell in table.select("caption, td, th"):
        cell.wrap_children(Element("div"))
    table.strip_tags("caption, thead, tbody, tfoot, tr, td, th").unwrap()


def _replace_with_lines(table: Element, cells_left: int) -> int:
    """Replace a table with one line per row, and return its number of cells. A merged cell's text appears only once."""
    from turbohtml import Element, Text

    texts = {}
    options = _options(mark_headings=False)
    for number, cell in enumerate(table.select("td, th")):
        content = Element("div")
        content.extend(cell.children)
        texts[str(number)] = content.to_markdown(options)
        cell.set_text(str(number))  # the library's grid repeats this in every position that the cell covers
    too_large = UserError(f"merged cells add over {MAX_ADDED_CELLS:,} cells to its tables. Check colspan and rowspan.")
    try:
        grid = table.rows()
    except ValueError as error:
        raise too_large from error
    if (size := sum(map(len, grid))) > cells_left:
        raise too_large
    lines = Element("p")
    for row in grid:
        if line := table_row(texts.pop(number, "") for number in row):
            lines.extend([Text(line), Element("br")])
    table.replace_with(*(child for caption in table.select("caption") for child in caption.children), lines)
    return size


def _options(mark_headings: bool) -> Markdown:
    """Only the words are wanted, so there are no escapes, emphasis marks or link addresses."""
    from turbohtml import Markdown

    def marked(heading: Element, text: str) -> str:
        return f"{_MARK}{heading.tag[1]}{text.replace(_MARK, '')}{_MARK}"

    headings = {f"h{level}": marked for level in range(1, 7)} if mark_headings else {}
    return Markdown(
        inline=Markdown.Inline(ignore_emphasis=True),
        links=Markdown.Links(ignore=True),
        images=Markdown.Images(mode="ignore"),
        escaping=Markdown.Escaping("none", asterisks=False, underscores=False),
        converters={VERBATIM: lambda element, _: element.text, **headings},
    )
