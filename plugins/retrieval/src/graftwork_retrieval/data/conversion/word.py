"""Word files, read by anydoc."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork import Source, UserError, first_line
from graftwork_retrieval.data.conversion.sections import Heading, Section, by_heading, table_row

if TYPE_CHECKING:
    from anydoc import Block, Inline


def read_word(source: Source, path: Path) -> Iterator[Section]:
    import anydoc

    from graftwork_retrieval.data.conversion.word_xml import without_hidden_text

    with path.open("rb") as file:
        try:
            # Unlike `to_markdown`, this function has no mode that uploads a document.
            document = anydoc.to_document(without_hidden_text(zipfile.ZipFile(file)), "docx")
        except UserError:
            raise
        except anydoc.ResourceLimitError as error:
            raise UserError(f"this Word file is too large or too deeply nested ({error}). Split it up.") from error
        except Exception as error:  # a damaged archive can fail anywhere in the libraries
            cause = (
                f"this is not a readable Word file ({first_line(error)}). Save it again as .docx, without a password."
            )
            raise UserError(cause) from error
    footnotes = [_text(note.blocks) for note in document.notes]
    return by_heading([*_parts(document.blocks), *footnotes], {})


def _parts(blocks: Iterable[Block]) -> Iterator[str | Heading]:
    for block in blocks:
        if block.level:
            yield Heading(block.level, _words(block.content or ()))
        elif block.list:
            lines = []
            for number, item in enumerate(block.list.items, start=block.list.start):
                marker = item.marker_label or ("-" if block.list.marker == "bullet" else f"{number}.")
                lines.append(f"{marker} {_text(item.blocks)}")
            yield "\n".join(lines)
        elif block.table:
            rows = [[slot.cell.blocks if slot.cell else [] for slot in row] for row in block.table.grid]
            if block.table.kind == "layout":
                yield from _parts(inner for row in rows for cell in row for inner in cell)
            else:
                yield "\n".join(filter(None, (table_row(map(_text, row)) for row in rows)))
        elif block.blocks:
            yield from _parts(block.blocks)
        elif text := block.text or _words(block.content or ()):
            yield text


def _text(blocks: Iterable[Block]) -> str:
    return "\n".join(part if isinstance(part, str) else part.text for part in _parts(blocks))


def _words(inlines: Iterable[Inline]) -> str:
    return "".join("\n" if each.kind == "line_break" else each.text or _words(each.content or ()) for each in inlines)
