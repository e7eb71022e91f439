"""What lists and record files have in common: the usual names of columns, and the values that are not plain text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graftwork import UserError
from graftwork_audio.layouts import Row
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
"""For each role, two lists of column names: the usual ones, and fallbacks for a table that has none of those."""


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


def make_row(place: str, folder: Path, audio: str | bytes, codes: Any, cells: Mapping[str, str]) -> Row:
    """Build a row from its text cells, by role. A role that is missing counts as an empty cell."""
    cell = defaultdict(str, cells)
    start, end = seconds(cell["start"], "start") or 0.0, seconds(cell["end"], "end")
    if end is None and (duration := seconds(cell["duration"], "duration")):
        end = start + duration
    split = split_within(cell["split"])
    if cell["split"] and split is None:
        raise UserError(f'the split "{cell["split"][:40]}" is unknown. Write train, val or test.')
    text = cell["text"] or cell["raw"]
    return Row(place, folder, audio, text, cell["speaker"], split, start, end, codes, cell["voice_description"])
