"""What is asked for at synthesis: a row's text and speaker, and long text in pieces."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graftwork import Record, UserError
from graftwork_audio.languages import iso_code, name_of, other_language
from graftwork_audio.speakers import Speakers

__all__ = [
    "PAUSE",
    "join_sentences",
    "located",
    "read_pause",
    "read_prompt",
    "sentence_rows",
    "split_sentences",
    "warn_of_other_language",
]

log = logging.getLogger("graftwork")

MAX_TEXT = 20_000
"""Characters in one row, about twenty minutes of speech."""

PAUSE = 0.2
"""Seconds between sentences."""
_LONGEST_PAUSE = 10.0
_AT_ONCE = 1500
"""Characters for pysbd, whose time grows faster than the text."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of a `UserError` from a speaker table, a front end or an audio file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def read_prompt(row: Record, speakers: Speakers, default_speaker: str | None = None) -> tuple[str, int]:
    """The text of a row to predict, and its speaker's index. The row's own speaker wins over the option's."""
    text, name = row.text("text"), row.text("speaker") or default_speaker or ""
    with located(row.place):
        if "text" not in row:
            raise UserError(f'there is no field "text", only {", ".join(row)}. Give that name to what is to be said.')
        if len(text) > MAX_TEXT:
            raise UserError(f"the text has {len(text):,} characters, over the limit of {MAX_TEXT:,}. Use several rows.")
        require_speech(text)
        if not name and len(speakers) > 1:
            try:
                speakers.index(name)
            except UserError as error:
                raise UserError(f"{error} Add speaker=NAME to the command, or a field speaker to the row.") from None
        return text, speakers.index(name)


def require_speech(text: str) -> None:
    if not text:
        raise UserError("the text is empty. Fill it in, or remove the row.")
    if not _has_words(text):
        raise UserError(f'the text "{text[:40]}" is only punctuation, so there is nothing to say. Write words.')


def read_pause(row: Record) -> float:
    """The seconds of silence that the row's field `pause` asks for, before its speech."""
    try:
        if 0 <= (seconds := float(row.text("pause") or 0)) <= _LONGEST_PAUSE:
            return seconds
    except ValueError:
        pass
    raise UserError(f'"pause" is the silence before the speech. Give 0 to {_LONGEST_PAUSE:g} seconds.', place=row.place)


def sentence_rows(row: Record, sentences: Sequence[str], pause: float = PAUSE) -> list[dict[str, Any]]:
    """For `Task.split_row`: a copy of `row` for each of its sentences."""
    first, *others = sentences
    return [{**row, "text": first}, *({**row, "text": sentence, "pause": pause} for sentence in others)]


def join_sentences(parts: Iterable[np.ndarray], rate: int, before: float = 0.0, between: float = PAUSE) -> np.ndarray:
    """The sentences' samples, with so many seconds of silence."""
    pieces: list[np.ndarray] = []
    for part in parts:
        pieces += [np.zeros(round(rate * (between if pieces else before)), np.float32), part]
    return np.concatenate(pieces)


def warn_of_other_language(row: Record, language: str) -> None:
    if other := other_language(row.text("text"), language):
        log.warning(
            "%s: the text looks like %s, and the voice speaks %s.", row.place, name_of(other), name_of(language)
        )


def split_sentences(text: str, limit: int = 300, language: str | None = None) -> list[str]:
    """The sentences of `text`. One over `limit` characters is cut at a comma or the like, else at a space."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n|(?<=[।؟])\s", text))
    sentences = [sentence for paragraph in paragraphs for sentence in _sentences(paragraph, language)]
    pieces = []
    for sentence in sentences:
        while len(sentence) > limit:
            breaks = (re.finditer(pattern, sentence[: limit + 1]) for pattern in (r"[,;:—] |[，、；]", " "))
            cut = next((ends[-1] for found in breaks if (ends := [match.end() for match in found])), limit)
            pieces.append(sentence[:cut].strip())
            sentence = sentence[cut:].strip()
        pieces.append(sentence)
    return [piece for piece in pieces if _has_words(piece)]


def _sentences(paragraph: str, language: str | None) -> Iterator[str]:
    """pysbd only says where to cut: the sentences that it returns can lack characters."""
    from pysbd import Segmenter
    from pysbd.languages import LANGUAGE_CODES

    code = iso_code(language or "en")
    segmenter = Segmenter(code if code in LANGUAGE_CODES else "en", char_span=True)
    while paragraph:
        window, start = paragraph[:_AT_ONCE], 0
        for span in segmenter.segment(window)[:-1] if re.search(r"[^\w\s,'’-].", window) else ():
            if _has_words(window[start : span.end]) and span.end < len(window):
                yield window[start : span.end].strip()
                start = span.end
        if len(paragraph) <= _AT_ONCE or not start:
            end = len(paragraph) if len(paragraph) <= _AT_ONCE else window.rfind(" ") + 1 or _AT_ONCE
            yield paragraph[start:end].strip()
            start = end
        paragraph = paragraph[start:]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
