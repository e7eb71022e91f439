"""Which encoding a text file has."""

from __future__ import annotations

import re

from graftwork import InputFile, UserError
from graftwork_formats.compression import refuse_gzip_bomb

_SAMPLE_BYTES = 200_000
_WESTERN = "Windows-1252"
_NOT_WESTERN = re.compile(r"[ÐÝÞðýþ\ufffd]|[£¥¹³¼¾¯][a-z]|[a-z][£¥¹¿Ÿ][a-z]|[\xa1-\xff]{4}")
"""What Turkish, Polish and other scripts look like in Windows-1252."""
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


def encoding_of(file: InputFile) -> str:
    start = file.start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, cause in _OTHER_FILES.items():
        if start.startswith(signatures) and not (signatures is _MARKUP and file.may_be_markup):
            raise UserError(cause, place=f"{file.path}:1")
    refuse_gzip_bomb(file)
    if not (sample := _sample(file)):
        return "utf-8"
    if (encoding := _detect(sample)) is None:
        cause = "this is not UTF-8, and its text does not show which code page it is in. Save it as UTF-8."
        raise UserError(cause, place=f"{file.path}:1")
    if not encoding.lower().startswith("utf-8"):
        file.note(f"{file.path}: read as {encoding.replace('utf', 'UTF')}")
    return encoding


def _sample(file: InputFile) -> bytes:
    """The lines that are not plain ASCII, since a file's first accent may come late."""
    sample = bytearray()
    with file.open_bytes() as raw:
        while len(sample) <= _SAMPLE_BYTES and (line := raw.readline(4096)):
            if not line.isascii() or b"\0" in line:
                sample += line
    if sample and not line and b"\0" not in sample:
        sample += b"\n"  # or chardet takes a last "à" for the start of a UTF-8 character that was cut off
    return bytes(sample)


def _detect(sample: bytes) -> str | None:
    """chardet's encoding, or `None` where two readings are about as likely.

    A table's few names say little, and chardet alone garbles one short Western table in seven.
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
