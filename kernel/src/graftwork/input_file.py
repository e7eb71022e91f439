"""A user's file as bytes or lines of text, within size limits. Plugins decompress it and detect its encoding."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from graftwork.errors import UserError
from graftwork.registry import get_registry

MAX_RECORD = 16 * 2**20
"""Characters in one line, cell or JSON record."""
_UNREADABLE = re.compile("[\0\udc80-\udcff]")
_MIXED = re.compile("[\0\udc80-\udcff]|[ÃĂ][\xa1-\xbf]|â€")
"""Also matches UTF-8 accents and quotes misread in a code page, which happens when files have been concatenated."""


class InputFile:
    """What a `Format` reads. `note` and `warn` tell the user something once."""

    max_record = MAX_RECORD

    def __init__(
        self, path: Path, note: Callable[[str], None], warn: Callable[[str], None], may_be_markup: bool = False
    ) -> None:
        self.path, self.note, self.warn = path, note, warn
        self.may_be_markup = may_be_markup
        """Whether the caller accepts HTML and XML, which are otherwise a download that went wrong."""

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content, unpacked if a plugin knows its compression."""
        path, registry = self.path, get_registry()
        try:
            if path.is_dir():
                raise UserError(f"{path}: this is a folder. Name a saved file.{registry.hint('graftwork-formats')}")
            if path.exists() and not path.is_file():
                raise UserError(f"{path}: this is a stream. Name a saved file.")
            with path.open("rb") as raw, registry.hook.graftwork_unpack(path=path, raw=raw) or nullcontext(raw) as file:
                yield file
        except FileNotFoundError:
            raise UserError(f"{path}: there is no such file. Check the path.") from None
        except OSError as error:
            raise UserError(
                f"{path}: cannot read ({error.strerror or error}). Check the file's permissions."
            ) from error

    @functools.cached_property
    def start(self) -> bytes:
        """The first 256 bytes, by which a format is recognised."""
        with self.open_bytes() as raw:
            return raw.read(256)

    @functools.cached_property
    def encoding(self) -> str:
        return get_registry().hook.graftwork_encoding(file=self) or "utf-8-sig"

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open as text, with every kind of line ending as `\\n`. Pass what you read to `check`."""
        with self.open_bytes() as raw:
            try:
                yield io.TextIOWrapper(raw, self.encoding, "surrogateescape")
            except UnicodeError as error:
                raise UserError(f"{self.path}:1: this is not valid {self.encoding} text. Save it as UTF-8.") from error

    def check(self, text: str, line: int) -> str:
        """Raise `UserError` for undecodable bytes in `text`, which begins on `line`."""
        if text.isascii() and "\0" not in text:
            return text
        if bad := (_UNREADABLE if self.encoding.lower().startswith("utf") else _MIXED).search(text):
            place = f"{self.path}:{line + text.count(chr(10), 0, bad.start())}"
            cause = "this line is not in the encoding of the others. Save all as UTF-8."
            if bad[0] == "\0":
                cause = (
                    "this line holds a NUL, as binary data does. Remove it. Save the data as CSV, TSV or JSON lines."
                )
            raise UserError(cause + get_registry().hint("graftwork-formats"), place=place)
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
