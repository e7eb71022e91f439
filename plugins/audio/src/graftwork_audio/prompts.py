"""What is asked for at synthesis: a row's text and speaker, and long text in pieces."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from graftwork import Record, UserError
from graftwork_audio.speakers import Speakers

__all__ = ["located", "read_prompt", "split_sentences"]

MAX_TEXT = 20_000
"""Characters in one row, about twenty minutes of speech."""

ABBREVIATIONS = {
    "mrs": "misess", "mr": "mister", "dr": "doctor", "drs": "doctors", "st": "saint", "co": "company",
    "jr": "junior", "maj": "major", "gen": "general", "rev": "reverend", "lt": "lieutenant", "hon": "honorable",
    "sgt": "sergeant", "capt": "captain", "esq": "esquire", "ltd": "limited", "col": "colonel", "ft": "fort",
}  # fmt: skip
_NO_END = re.compile(rf"(?:\b(?:[^\W\d]|ms|prof|vs|{'|'.join(ABBREVIATIONS)}))\.\s*$", re.IGNORECASE)
_END = re.compile(r"""[.!?…।؟]["'”’»)\]]*\s+|[。！？][」』”]*|\n\s*\n""")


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


def split_sentences(text: str, limit: int = 300) -> list[str]:
    """The sentences of `text`. One over `limit` characters is cut at a comma or the like, else at a space."""
    sentences: list[str] = []
    start = 0
    for end in [*(match.end() for match in _END.finditer(text)), len(text)]:
        sentence = text[start:end]
        if end == len(text) or (_has_words(sentence) and not _NO_END.search(sentence[-12:])):
            sentences.append(" ".join(sentence.split()))
            start = end
    pieces = []
    for sentence in sentences:
        while len(sentence) > limit:
            breaks = (re.finditer(pattern, sentence[: limit + 1]) for pattern in (r"[,;:—] |[，、；]", " "))
            cut = next((ends[-1] for found in breaks if (ends := [match.end() for match in found])), limit)
            pieces.append(sentence[:cut].strip())
            sentence = sentence[cut:].strip()
        pieces.append(sentence)
    return [piece for piece in pieces if _has_words(piece)]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
