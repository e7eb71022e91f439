"""Speech corpora as examples, with every clip decoded and checked once."""

from __future__ import annotations

import hashlib
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graftwork import Example, Problem, Settings, Source, UserError, setting
from graftwork_audio.layouts import Row, read_rows
from graftwork_audio.prompts import MAX_TEXT, require_speech
from graftwork_audio.text import characters
from graftwork_audio.waves import SUFFIXES, decode, in_parallel

__all__ = ["FORMATS", "CorpusSettings", "read_corpus"]

FORMATS = """\
A list with lines of path|text or path|speaker|text; paths are relative to the list.
An LJSpeech folder: metadata.csv with id|text or id|raw|normalised, and wavs/ID.wav.
A folder of audio with a .txt or .lab beside each clip; subfolders name the speakers.
A CSV, TSV, JSON lines or Parquet file with the columns audio, text and (optionally) speaker.
Audio is WAV, FLAC, MP3 or Ogg, at any sample rate."""


class CorpusSettings(Settings):
    """A base for a speech task's settings."""

    layout: Literal["auto", "plain", "speakers", "ljspeech"] = setting(
        "auto", "A list without a header. plain: path|text. speakers: path|speaker|text. ljspeech: id|raw|normalised."
    )
    columns: dict[str, str] = setting({}, "A record file's column for each role, such as task.columns.text=sentence.")


def read_corpus(source: Source, settings: CorpusSettings, *, codes: bool = False) -> Iterator[Example]:
    """For `Task.read`. Bad rows are rejected. An example's values are:

    text, speaker          as typed; the speaker is "" where the corpus names none
    audio, rate, seconds   the clip's absolute path, own sample rate and length

    With `codes`, a record may have a field `codes` in place of audio. Its values then have `codes` and none of
    the last three: a list as it was given (ranges and shapes are for the caller to check), or the absolute path
    of a .npy file that holds integers.
    """
    rates: Counter[int] = Counter()
    mixed_down = 0
    rows = read_rows(source, settings.layout, settings.columns, codes)
    for example, channels in in_parallel(_checked, rows):
        if isinstance(example, Problem):
            source.reject(example.place, example.cause)
            continue
        if channels:
            rates[example.values["rate"]] += 1
        mixed_down += channels > 1
        yield example
    if mixed_down:
        source.note(f"{source.path}: clips with several channels ({mixed_down:,}) are mixed down to mono")
    if len(rates) > 1:
        counts = ", ".join(f"{count:,} at {rate} Hz" for rate, count in rates.most_common())
        source.note(f"{source.path}: clips differ in sample rate ({counts}); all are resampled to the model's")


def _checked(row: Row) -> tuple[Example | Problem, int]:
    """Also the number of channels; 0 without audio."""
    try:
        require_speech(row.text)
        if len(row.text) > MAX_TEXT:
            raise UserError(f"the text is longer than {MAX_TEXT:,} characters. Cut the clip into sentences.")
        if row.codes is not None:
            values, digest, channels = *_ready_codes(row), 0
        else:
            path = _find(row.audio, row.folder, SUFFIXES)
            clip = decode(path)
            values = {"audio": path, "rate": clip.rate, "seconds": len(clip.samples) / clip.rate}
            digest, channels = _digest(clip.rate, clip.samples.tobytes()), clip.channels
    except UserError as error:
        return Problem(row.place, str(error)), 0
    speaker = unicodedata.normalize("NFC", row.speaker)  # macOS writes an accent apart from its letter
    values |= {"text": row.text, "speaker": speaker}
    # The only clip with a letter or a speaker must not be held out, or training would not know it.
    labels = [f"speaker {speaker}", *sorted(set(characters(row.text)))]
    content = [digest, row.text, speaker]
    return Example(values, row.place, row.split, group=digest, content=content, labels=labels), channels


def _ready_codes(row: Row) -> tuple[dict[str, Any], str]:
    codes = stored = row.codes
    if isinstance(codes, str) and codes.lower().endswith(".npy"):
        stored = _find(codes, row.folder, (".npy",))
        try:
            array = np.load(stored, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise UserError(f"{stored} is missing, or is no NumPy array. Save the codes with numpy.save.") from None
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu":
            raise UserError(f"{stored} does not hold one array of integers. Save the codes as integers.")
        codes = array.tolist()
    elif isinstance(codes, str):
        try:
            codes = stored = json.loads(codes)
        except (ValueError, RecursionError):
            codes = None
    if not isinstance(codes, list):
        raise UserError("the codes are no list. Write [1, 2, 3], a list per codebook, or the path of a .npy file.")
    return {"codes": stored}, _digest("codes", json.dumps(codes, default=str).encode())


def _digest(kind: object, content: bytes) -> str:
    return hashlib.sha256(f"{kind}:".encode() + content).hexdigest()


def _find(name: str, folder: Path, suffixes: tuple[str, ...]) -> str:
    """The file that a list in `folder` means by `name`; failing that, where it was expected."""
    if not name:
        raise UserError("the row names no audio file. Fill in the path, or remove the row.")
    names = list(dict.fromkeys([name, name.replace("\\", "/")]))
    expected = folder / names[-1]
    if not name.lower().endswith(suffixes):  # an id
        names = [f"{each}{suffix}" for suffix in ("", *suffixes) for each in names]
        if (folder / "wavs").is_dir() and not Path(name).suffix:
            expected = folder / "wavs" / f"{name}{suffixes[0]}"
    # Lists kept in a folder of their own name clips from the one above it, or from where the trainer is started.
    for root in (folder, folder / "wavs", folder / "clips", folder.absolute().parent, Path()):
        for each in names:
            if os.path.isfile(path := os.path.join(root, each)):
                return os.path.realpath(path)
    return str(expected)
