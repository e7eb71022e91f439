"""A file as lines of text, within limits."""

from __future__ import annotations

import functools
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
MAX_EXPANSION = 200
"""How many times its size a gzip file may unpack to, beyond `MAX_RECORD` bytes."""

_SAMPLE_BYTES = 200_000
_WESTERN = "Windows-1252"
_NOT_WESTERN = re.compile(r"[ÐÝÞðýþ\ufffd]|[£¥¹³¼¾¯][a-z]|[a-z][£¥¹¿Ÿ][a-z]|[\xa1-\xff]{4}")
"""What Turkish, Polish and other scripts look like in Windows-1252."""
_UNREADABLE = re.compile("[\0\udc80-\udcff]")
_MIXED = re.compile("[\0\udc80-\udcff]|[ÃĂ][\xa1-\xbf]|â€")
"""Also what UTF-8's accents and quotes become in a code page: files that were joined have both."""
_COMMENTS = ("//", "#", "```")
_SAVE_AS_TEXT = "Save the data as CSV, TSV or JSON lines."
_MARKUP = (b"<!doctype", b"<html", b"<?xml", b"<head", b"<table")
_OTHER_FILES = {
    (b"pk\x03\x04", b"\xd0\xcf\x11\xe0"): f"this is a workbook or a zip archive. {_SAVE_AS_TEXT}",
    (b"%pdf",): f"this is a PDF document. {_SAVE_AS_TEXT}",
    (b"\xfd7zxz", b"\x28\xb5\x2f\xfd", b"bzh9"): "this file is compressed, and only gzip is read. Unpack it first.",
    (b"\x80\x04", b"\x80\x05", b"\x80\x02"): f"this is a Python pickle, which is never opened. {_SAVE_AS_TEXT}",
    _MARKUP: "this is a web page or XML. Download the raw data file.",
    (b"version https://git-lfs",): "this is a Git LFS placeholder, not the data. Run `git lfs pull`.",
    (b"{\\rtf",): "this is a rich-text document. Save it as plain text.",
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


def _detect(sample: bytes) -> str | None:
    """chardet's encoding, or `None` where two readings are about as likely.

    A table's few names say little, and chardet alone takes one Western table in ten for another code page.
    """
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect_all(sample, encoding_era=era, prefer_superset=True, ignore_threshold=True)
    (best, confidence), *others = [(guess["encoding"] or _WESTERN, guess["confidence"]) for guess in found]
    if best.lower().startswith("utf") or sample.isascii():
        return best
    text = sample.decode(best, "replace")
    rivals = {name: score for name, score in others if sample.decode(name, "replace") != text}
    if _NOT_WESTERN.search(sample.decode(_WESTERN, "replace")):
        return best if confidence >= max(0.02, 1.2 * max(rivals.values(), default=0)) else None
    if best not in ("Windows-1250", "Windows-1257") and confidence < 0.15:  # single accents, not another script
        return _WESTERN
    lead = confidence / max(rivals.get(_WESTERN, 0), 1e-9)
    if lead >= 2 and confidence >= 0.04:
        return best
    return None if lead >= 1.4 and confidence >= 0.05 else _WESTERN


class TextFile:
    def __init__(self, path: Path, note: Callable[[str], None], may_be_markup: bool = False) -> None:
        self.path, self._note, self._may_be_markup = path, note, may_be_markup

    @functools.cached_property
    def encoding(self) -> str:
        # Plain ASCII says nothing about the encoding, and a file's first accent may come late.
        sample = bytearray()
        with open_bytes(self.path) as raw:
            self._refuse_other_files(raw)
            while len(sample) <= _SAMPLE_BYTES and (line := raw.readline(4096)):
                if not line.isascii() or b"\0" in line:
                    sample += line
        if sample and not line and b"\0" not in sample:
            sample += b"\n"  # or chardet takes a last "à" for the start of a UTF-8 character that was cut off
        if (encoding := _detect(bytes(sample))) is None:
            cause = "this is not UTF-8, and its text does not show which code page it is in. Save it as UTF-8."
            raise UserError(cause, place=f"{self.path}:1")
        if not encoding.lower().startswith("utf-8"):
            self._note(f"{self.path}: read as {encoding.replace('utf', 'UTF')}")
        return encoding

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """With every kind of line end as `\\n`. Give what is read to `check`."""
        with open_bytes(self.path) as raw:
            try:
                yield io.TextIOWrapper(raw, self.encoding, "surrogateescape")
            except UnicodeError as error:
                raise UserError(f"{self.path}:1: this is not valid {self.encoding} text. Save it as UTF-8.") from error

    def check(self, text: str, line: int) -> str:
        """Refuse bytes that are no characters in `text`, which begins on `line`."""
        if text.isascii() and "\0" not in text:
            return text
        if bad := (_UNREADABLE if self.encoding.lower().startswith("utf") else _MIXED).search(text):
            place = f"{self.path}:{line + text.count(chr(10), 0, bad.start())}"
            if bad[0] == "\0":
                raise UserError(f"{place}: this line holds a NUL, as binary data does. Remove it. {_SAVE_AS_TEXT}")
            raise UserError(f"{place}: this line is not in the encoding of the others. Save all as UTF-8.")
        return text

    def lines(self) -> Iterator[str]:
        """Each line with its end, never holding more than one."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), start=1):
                if len(line) > MAX_RECORD:
                    cause = f"the line is longer than {MAX_RECORD:,} characters. Split it up."
                    raise UserError(f"{self.path}:{number}: {cause}")
                # Joined files keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                yield self.check(line, number).lstrip("\ufeff").removesuffix("\x1a")

    def format(self) -> Literal["Parquet", "Arrow", "JSON", "text"]:
        with open_bytes(self.path) as raw:
            signature = raw.read(6)
        if signature.startswith(b"PAR1"):
            return "Parquet"
        if signature.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return "Arrow"
        with self.open() as text:
            start = text.read(4096)
        # After a comment or a code fence too, which is then named as the broken line that it is.
        first = next(
            (line for line in map(str.strip, start.splitlines()) if line and not line.startswith(_COMMENTS)), ""
        )
        starts_object = re.match(r"""\{\s*(["'}]|\w+\s*:|$)""", first)
        starts_array = re.match(r"""\[\s*([\[\]{"]|$|-?\d+\s*,.*\],?$)""", first)
        return "JSON" if starts_object or starts_array else "text"

    def _refuse_other_files(self, raw: IO[bytes]) -> None:
        start = raw.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for signatures, cause in _OTHER_FILES.items():
            if start.startswith(signatures) and not (signatures is _MARKUP and self._may_be_markup):
                raise UserError(f"{self.path}:1: {cause}")
        if isinstance(raw, gzip.GzipFile):
            raw.seek(max(MAX_RECORD, MAX_EXPANSION * self.path.stat().st_size))
            if raw.read(1):
                raise UserError(
                    f"{self.path}:1: it unpacks to over {MAX_EXPANSION} times its size, which data does not. "
                    "If it is the right file, unpack it first."
                )
        raw.seek(0)
