"""The input of synthesis: a row's text and speaker, and long text in pieces."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Record, UserError
from graftwork_audio.languages import iso_code, name_of, other_language
from graftwork_audio.lexicon import respell
from graftwork_audio.speakers import Speakers
from graftwork_audio.spoken.abbreviations import ends_with_title

__all__ = [
    "PAUSE",
    "join_sentences",
    "located",
    "read_pause",
    "read_prompt",
    "read_sentences",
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
_BREAK = re.compile(r"<break\b([^<>]*)>(?:</break>)?", re.IGNORECASE)
_BREAK_TIME = re.compile(r"""\s*time\s*=\s*["'“”]?(\d*\.?\d+) ?(m?s)["'“”]?\s*/?""")
_BREAK_STRENGTHS = {"none": 0.0, "x-weak": 0.1, "weak": 0.2, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}
_WINDOW_CHARACTERS = 1500
"""How much text pysbd gets at once. Its running time is superlinear in the text's length."""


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
            raise UserError(
                f'there is no field "text", only {", ".join(row)}. Give that name to the field with the text to speak.'
            )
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
    """The seconds of silence before the row's speech: its field `pause`, and any breaks that begin its text."""
    try:
        seconds = float(row.text("pause") or 0)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _LONGEST_PAUSE:
        cause = f'"pause" is the silence before the speech. Give 0 to {_LONGEST_PAUSE:g} seconds.'
        raise UserError(cause, place=row.place)
    with located(row.place):
        opening = itertools.takewhile(lambda part: not _has_words(part[0]), _split_at_breaks(row.text("text")))
        return min(seconds + sum(pause for _, pause in opening), _LONGEST_PAUSE)


def read_sentences(
    text: str, language: str | None = None, lexicon: Path | None = None, between: float = PAUSE
) -> tuple[list[str], list[float]]:
    """The sentences of `text`, respelled by the lexicon, and the seconds of silence after each.

    The silence is `between`, unless a tag such as <break time="1s"/> sets it. Bad text raises a `UserError`.
    """
    sentences: list[str] = []
    pauses: list[float] = []
    for part, pause in _split_at_breaks(respell(text, lexicon)):
        if found := split_sentences(part, language=language):
            sentences += found
            pauses += [between] * (len(found) - 1) + [0.0]
        if pauses:
            pauses[-1] = min(pauses[-1] + pause, _LONGEST_PAUSE)
    if not sentences:
        raise UserError("the text has nothing that can be pronounced. Write words.")
    return sentences, pauses


def _split_at_breaks(text: str) -> Iterator[tuple[str, float]]:
    """Yield the text between break tags, each part with the length in seconds of the break that follows it."""
    start = 0
    for tag in _BREAK.finditer(text):
        yield text[start : tag.start()], _seconds_of(tag)
        start = tag.end()
    yield text[start:], 0.0


def _seconds_of(tag: re.Match[str]) -> float:
    strength = re.sub(r"""strength|[\s="'/]""", "", tag[1]) or "medium"
    if strength in _BREAK_STRENGTHS:
        return _BREAK_STRENGTHS[strength]
    if time := _BREAK_TIME.fullmatch(tag[1]):
        seconds = float(time[1]) / (1000 if time[2] == "ms" else 1)
        if seconds <= _LONGEST_PAUSE:
            return seconds
    raise UserError(
        f'{tag[0][:60]} is not a pause of up to {_LONGEST_PAUSE:g} seconds. Write <break time="1.5s"/> or "300ms".'
    )


def sentence_rows(
    row: Record, sentences: Sequence[str], pause: float | Sequence[float] = PAUSE
) -> list[dict[str, Any]]:
    """For `Task.split_row`: a copy of `row` for each of its sentences. `pause` is as `between` in `join_sentences`."""
    *between, last = _pause_after_each(len(sentences), pause)
    rows = [{**row, "text": sentence} for sentence in sentences]
    for each, before in zip(rows, [read_pause(row), *between], strict=True):
        if before or each is not rows[0]:
            each["pause"] = before
    if last:
        rows[-1]["text"] += f'<break time="{last:f}s"/>'
    return rows


def join_sentences(
    parts: Iterable[np.ndarray], rate: int, before: float = 0.0, between: float | Sequence[float] = PAUSE
) -> np.ndarray:
    """Join the sentences with `between` seconds of silence. `between` may list the pause after each one."""
    spoken = list(parts)
    pieces = [np.zeros(round(rate * before), np.float32)]
    for part, pause in zip(spoken, _pause_after_each(len(spoken), between), strict=True):
        pieces += [part, np.zeros(round(rate * pause), np.float32)]
    return np.concatenate(pieces)


def _pause_after_each(count: int, pauses: float | Sequence[float]) -> Sequence[float]:
    return pauses if isinstance(pauses, Sequence) else [pauses] * (count - 1) + [0.0]


def warn_of_other_language(row: Record, language: str) -> None:
    if other := other_language(_BREAK.sub(" ", row.text("text")), language):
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
            head = sentence[: limit + 1]
            up_to_last_break = re.match(r".*(?:[,;:—] |[，、；])", head) or re.match(r".* ", head)
            cut = up_to_last_break.end() if up_to_last_break else limit
            pieces.append(sentence[:cut].strip())
            sentence = sentence[cut:].strip()
        pieces.append(sentence)
    return [piece for piece in pieces if _has_words(piece)]


def _sentences(paragraph: str, language: str | None) -> Iterator[str]:
    """Only pysbd's offsets are used, because the sentences that it returns can lack characters."""
    from pysbd import Segmenter
    from pysbd.languages import LANGUAGE_CODES

    code = iso_code(language or "en")
    segmenter = Segmenter(code if code in LANGUAGE_CODES else "en", char_span=True)
    while paragraph:
        window, start = paragraph[:_WINDOW_CHARACTERS], 0
        for span in segmenter.segment(window)[:-1] if re.search(r"[^\w\s,'’-].", window) else ():
            sentence = window[start : span.end].strip()
            if _has_words(sentence) and span.end < len(window) and not ends_with_title(sentence, code):
                yield sentence
                start = span.end
        if window == paragraph:
            yield window[start:].strip()
            return
        if not start:  # no sentence ends in this window
            start = window.rfind(" ") + 1 or len(window)
            yield window[:start].strip()
        paragraph = paragraph[start:]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
