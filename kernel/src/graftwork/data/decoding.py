"""Bytes to lines of text, whatever saved them."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, cast

from graftwork.errors import UserError

MAX_RECORD = 16 * 2**20
"""Characters in one line, cell or JSON record."""

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_PUNCTUATION = "…‘’“”–—\xa0«»‹›®™".encode("cp1252")
_ASIDES = ("//", "#", "```")
_SAVE_AS_TEXT = "Save the data as CSV, TSV or JSON lines."
_OTHER_FILES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): f"this is a workbook or a zip archive. {_SAVE_AS_TEXT}",
    (b"%PDF",): f"this is a PDF document. {_SAVE_AS_TEXT}",
    (b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9"): "this file is compressed, and only gzip is read. Unpack it first.",
    (b"\x80\x04", b"\x80\x05", b"\x80\x02"): f"this is a Python pickle, which is never opened. {_SAVE_AS_TEXT}",
}
_OTHER_TEXTS = {
    ("<!doctype", "<html", "<?xml", "<head", "<table"): "this is a web page or XML. Download the raw data file.",
    ("version https://git-lfs",): "this is a Git LFS placeholder, not the data. Run `git lfs pull`.",
    ("{\\rtf",): "this is a rich-text document. Save it as plain text.",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzipped."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: this is a {'folder' if path.is_dir() else 'stream'}. Name a saved file.")
        with path.open("rb") as raw:
            if raw.peek(2)[:2] == b"\x1f\x8b":
                with gzip.open(raw) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield raw
    except FileNotFoundError:
        raise UserError(f"{path}: there is no such file. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}:1: the gzip file is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{path}: cannot read ({error.strerror or error}). Check the file's permissions.") from error


class TextFile:
    """A file as text. Finding its encoding takes a pass over all of it, so that is done once."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.path, self._note = path, note
        self._encoding = ""

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """With every kind of line end as `\\n`."""
        with open_bytes(self.path) as raw:
            encoding = self._encoding = self._encoding or _encoding(self.path, raw)
            if encoding != "utf-8-sig":
                self._note(f"{self.path}: read as {'Windows-1252' if encoding == 'cp1252' else encoding.upper()}")
            raw.seek(0)
            text = io.TextIOWrapper(raw, encoding)
            try:
                start = text.read(256).lstrip().lower()
                for signs, cause in _OTHER_TEXTS.items():
                    if start.startswith(signs):
                        raise UserError(f"{self.path}:1: {cause}")
                text.seek(0)
                yield text
            except UnicodeError as error:
                raise UserError(f"{self.path}:1: this is not valid {encoding} text. Save it as UTF-8.") from error

    def lines(self) -> Iterator[str]:
        """Each line with its end, never holding more than one."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), start=1):
                if len(line) > MAX_RECORD:
                    cause = f"the line is longer than {MAX_RECORD:,} characters. Split it up."
                    raise UserError(f"{self.path}:{number}: {cause}")
                if "\0" in line:
                    raise UserError(f"{self.path}:{number}: this line holds a NUL, as binary data does. Remove it.")
                # Joined files keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")

    def format(self) -> Literal["Parquet", "JSON", "text"]:
        with open_bytes(self.path) as raw:
            if raw.read(4) == b"PAR1":
                return "Parquet"
        with self.open() as text:
            start = text.read(4096)
        # After a comment or a code fence too, which is then named as the broken line that it is.
        lines = (line for line in map(str.strip, start.splitlines()) if line and not line.startswith(_ASIDES))
        return "JSON" if re.match(r"""\{\s*(["'}]|\w+\s*:|$)|\[\s*([\[\]{"]|$)""", next(lines, "")) else "text"


def _encoding(path: Path, raw: IO[bytes]) -> str:
    head = raw.read(4096)
    for signs, cause in _OTHER_FILES.items():
        if head.startswith(signs):
            raise UserError(f"{path}:1: {cause}")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > 2:  # UTF-16 without a mark: separators and spaces have a zero on one side
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(8 * min(even, odd), len(head) // 64):
            return "utf-16-le" if odd > even else "utf-16-be"
        raise UserError(f"{path}:1: this is binary data, not text. {_SAVE_AS_TEXT}")

    # The whole file decides: its first accent may come late. Valid UTF-8 beside stray bytes is a
    # mixture, in which either reading would garble some text.
    raw.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    lines, unbroken, first_bad, is_western = 1, 0, 0, True
    while (is_western or not first_bad) and unbroken <= 2**30:
        block = raw.read(2**20)
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            is_western = is_western and _could_be_western(block, text)
            try:
                text.encode()
            except UnicodeEncodeError as error:
                first_bad = first_bad or lines + text.count("\n", 0, error.start)
        lines += block.count(b"\n")
        unbroken = 0 if b"\n" in block or b"\r" in block or b"}" in block else unbroken + 16 * len(block)
        if not block:
            break
    if not first_bad:
        return "utf-8-sig"
    if not is_western:
        raise UserError(
            f"{path}:{first_bad}: this line is not UTF-8, and the file is not Windows-1252 either. Save it as UTF-8."
        )
    return "cp1252"


def _could_be_western(block: bytes, as_utf8: str) -> bool:
    """Whether Windows-1252 is a sound reading of these bytes."""
    if re.search(rb"[\xc0-\xff]{5}", block):  # other code pages have long runs of what would be accents
        return False
    # An accent before a quote or a no-break space ("Fuß“", "été »") is valid UTF-8 by accident.
    valid = (character.encode("utf-8", "ignore") for character in set(as_utf8))
    return all(len(code) < 2 or (code[0] not in b"\xc2\xc3\xe2" and not code[1:].strip(_PUNCTUATION)) for code in valid)
