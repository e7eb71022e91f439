"""A list without a header, such as lines of path|speaker|text."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from graftwork import Source, UserError
from graftwork_audio.layouts import Layout, Row
from graftwork_audio.layouts.column_guess import guess_columns
from graftwork_audio.layouts.columns import ROLES, SKIP, as_setting, stated_columns
from graftwork_audio.layouts.fields import USUAL_NAMES, make_row
from graftwork_audio.layouts.roots import choose_root
from graftwork_audio.waves import SUFFIXES

_SAMPLE = 2000


class HeaderlessList(Layout):
    def recognises(self, path: Path) -> bool:
        return path.is_file() and not self.settings.columns and self._separator(path) is not None

    def rows(self, path: Path) -> Iterator[Row]:
        separator = self._separator(path)
        assert separator is not None
        is_stated = self.settings.layout != "auto"
        roles = stated_columns(self.settings.layout) if is_stated else self._guess(path, separator)
        form = separator.join(roles)
        may_join = roles[-1] == "text" and "raw" not in roles
        described = False
        for place, cells in self._table(path, separator):
            if is_stated and may_join and len(cells) > len(roles):
                cells[len(roles) - 1 :] = [separator.join(cells[len(roles) - 1 :])]
            if len(cells) > len(roles):
                fix = "Remove one."
                if may_join:
                    fix = f"If {separator} belongs to the text, set {as_setting(roles)}."
                self.source.reject(place, f"the line has {len(cells)} fields, not {form}. {fix}")
            elif len(cells) < 2:
                self.source.reject(place, f"the line is not {form}. Complete or remove it.")
            else:
                cells = [cell.strip() for cell in cells] + [""] * (len(roles) - len(cells))
                if not described:
                    self._describe(path, form, roles, cells)
                    described = True
                try:
                    yield self._row(place, path.parent, dict(zip(roles, cells, strict=True)))
                except UserError as error:
                    self.source.reject(place, str(error))

    def _row(self, place: str, folder: Path, fields: dict[str, str]) -> Row:
        if fields.get("speaker") == "" and self._wanted.speakers:
            raise UserError("the speaker is empty. Fill it in.")
        if "start" not in fields:
            fields["duration"] = ""  # without a start, it is only the length of the whole file
        codes = (fields.get("codes") or None) if self._wanted.codes else None
        return make_row(place, folder, fields.get("path", ""), codes, fields)

    def _describe(self, path: Path, form: str, roles: list[str], cells: list[str]) -> None:
        """Show how the first row was read, so that the user notices a wrong guess."""
        columns = list(enumerate(zip(roles, cells, strict=True), start=1))
        shown = [f'{role} "{cell[:40]}"' for _, (role, cell) in columns if role in ("speaker", "text") and cell]
        self.source.note(f"{path}: a list of {form}, beginning with {', '.join(shown) or 'no text'}")
        used = set(ROLES)
        if self.settings.layout != "auto":
            used.add(SKIP)  # the user chose to skip it
        if not self._wanted.descriptions:
            used.remove("voice_description")
        if not self._wanted.codes:
            used.remove("codes")
        if unused := [f'{number} ("{cell[:40]}")' for number, (role, cell) in columns if role not in used and cell]:
            self.source.warn(f"{path}: unused columns: {', '.join(unused)}. task.layout states what each column is.")

    def _guess(self, path: Path, separator: str) -> list[str]:
        table = self._table(path, separator)
        sample = list(itertools.islice(table, _SAMPLE))
        # A list may be sorted by split, so add one later row from each split.
        sample += {split: row for row in table for split in map(Source.split_named, row[1]) if split}.values()
        rows = [cells for _, cells in sample]
        # Prose has a space after its commas; the program that wrote the list put none after the first.
        wide = [cells for cells in rows if len(cells) > 2]
        in_text = separator in ",;:" and any(cells[2][:1] == " " and cells[1][:1] != " " for cells in wide)
        place = sample[0][0] if sample else f"{path}:1"
        return guess_columns(place, [[cell.strip() for cell in cells] for cells in rows], in_text)

    def _table(self, path: Path, separator: str) -> Iterator[tuple[str, list[str]]]:
        rows = ((place, _cells(line, separator)) for place, line in self.source.lines(path))
        filled = ((place, cells) for place, cells in rows if "".join(cells).strip())
        return itertools.dropwhile(lambda row: self._is_title(*row), filled)

    def _is_title(self, place: str, cells: list[str]) -> bool:
        first, *rest = cells
        names_clip = any(suffix in first.lower() for suffix in SUFFIXES)
        # A title has several words, unlike an id. Excel's `sep=` line counts as one too.
        if names_clip or "".join(rest).strip() or not (" " in first.strip() or first.startswith("sep=")):
            return False
        self.source.warn(f'{place}: "{first[:40]}" is taken for a title, and skipped.')
        return True

    def _separator(self, path: Path) -> str | None:
        """`None` for a record file: JSON, Parquet, or a table with a header."""
        lines = [line.strip() for line in self.source.head(path)]
        if not lines or any(map(_has_usual_names, lines[:20])):
            return None
        # The best evidence is a path with an audio extension. Next come bars and tabs, which prose does not have. Last
        # come ids that name an existing file, or that are followed by a sentence.
        tests = [
            *((separator, _has_audio_path) for separator in "|\t;,"),
            *((separator, _always) for separator in "|\t"),
            *((separator, _id_names_a_file(path.parent, lines, separator)) for separator in ";,:"),
            *((separator, _id_and_sentence) for separator in ";,"),
        ]
        for separator, test in tests:
            rows = [[cell.strip(' "') for cell in line.split(separator)] for line in lines]
            passed = [len(cells) > 1 and test(cells) for cells in rows]
            if 2 * sum(passed) >= len(rows) or (passed[0] and test is _has_audio_path):
                # If the clips start on the second line, the first may be a header with unusual names.
                is_header = not passed[0] and len(rows[0]) > 1 and all(map(_could_be_column_name, rows[0]))
                return None if is_header and self.settings.layout == "auto" else separator
        if self.settings.layout != "auto":
            return next((separator for separator in ";," if all(separator in line for line in lines)), None)
        return None


def _has_usual_names(line: str) -> bool:
    cells = {re.sub(r"[\s\-]+", "_", cell.strip(' "').casefold()) for cell in re.split(r"[|\t,;]", line)}
    has_text, has_audio = (not cells.isdisjoint(itertools.chain(*USUAL_NAMES[role])) for role in ("text", "audio"))
    return has_text and (has_audio or "codes" in cells)


def _has_audio_path(cells: list[str]) -> bool:
    """Whether a cell has an audio extension. A bar or a tab in or before it means that the separator is wrong."""
    for cell in cells:
        if "|" in cell or "\t" in cell:
            return False
        if cell.lower().endswith(SUFFIXES):
            return True
    return False


def _id_names_a_file(folder: Path, lines: list[str], separator: str) -> Callable[[list[str]], bool]:
    """A test of whether a row's first cell names a clip. The disk is searched only if the test is used."""
    names = [(line.partition(separator)[0].strip(' "'), "") for line in lines]
    root = functools.cache(lambda: choose_root(folder, names, SUFFIXES))
    return lambda cells: (root().find(cells[0]) or "").lower().endswith(SUFFIXES)


def _id_and_sentence(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"[\w/.-]+", cells[0])) and cells[-1].endswith(tuple(".!?。！？"))


def _always(cells: list[str]) -> bool:
    return True


def _could_be_column_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]+( \w+)?", cell))


def _cells(line: str, separator: str) -> list[str]:
    """Split a line. With bars or tabs as separators, quotes are ordinary text unless they clearly follow CSV rules."""
    cells = line.split(separator)
    if '"' in line:
        quoted = rf'"(?:[^"]|"")*"|[^"{re.escape(separator)}]*'
        regular = re.fullmatch(rf"(?:(?:{quoted}){re.escape(separator)})*(?:{quoted})", line)
        if regular and len(line) < csv.field_size_limit():
            parsed = next(csv.reader([line], delimiter=separator))
            if separator in ",;" or line.startswith('"') or '""' in line or len(parsed) < len(cells):
                cells = parsed
    while len(cells) > 2 and not cells[-1].strip():
        cells.pop()
    return cells
