"""What lists and record files have in common: the usual names of columns, and the values that are not plain text."""

from __future__ import annotations

import math

from graftwork import UserError
from graftwork_audio.layouts.files import split_within

USUAL_NAMES = {
    "audio": [
        [
            *("audio", "path", "file", "file_name", "filename", "audio_path", "audio_file", "audio_filepath"),
            *("wav", "wav_path", "wav_filename"),
        ],
        ["id"],
    ],
    "text": [
        ["text", "transcript", "transcription", "sentence"],
        ["normalized_text", "text_normalized", "normalized_transcription"],
    ],
    "speaker": [["speaker", "speaker_id", "speaker_name", "client_id"], ["spk", "spk_id"]],
}
"""For each role, its names; then those that count where no column has one of the first."""


def seconds(text: str, name: str) -> float | None:
    """`None` for an empty cell."""
    if not text:
        return None
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UserError(f'the {name} "{text[:40]}" is not a time in seconds. Write it like 12.5.')
    return value


def span(start: str, end: str, duration: str) -> tuple[float, float | None]:
    """Where a clip lies in its recording. Any of the cells may be empty."""
    first = seconds(start, "start") or 0.0
    if not end and (length := seconds(duration, "duration")):
        return first, first + length
    return first, seconds(end, "end")


def split_of(text: str) -> str | None:
    split = split_within(text)
    if text and split is None:
        raise UserError(f'the split "{text[:40]}" is unknown. Write train, val or test.')
    return split
