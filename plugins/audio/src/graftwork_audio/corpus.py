"""Speech corpora as examples, with every clip decoded and checked once."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Example, Problem, Source, UserError
from graftwork_audio.layouts import Reader, Row, Wanted
from graftwork_audio.layouts.files import Tree
from graftwork_audio.layouts.roots import Root, choose_root
from graftwork_audio.layouts.settings import CorpusSettings
from graftwork_audio.prompts import MAX_TEXT, require_speech
from graftwork_audio.text import characters
from graftwork_audio.waves import CUT_IT, SUFFIXES, cut, decode, in_parallel

__all__ = ["FORMATS", "CorpusSettings", "read_corpus"]

_LONG_CLIP_SECONDS = 40
_ROWS_FOR_ROOT = 10_000
"""How many of a list's first rows are used to find the folder that its paths are relative to."""
_CACHE_LOCK = threading.Lock()

FORMATS = """\
A list with lines such as path|text or path|speaker|text; for other columns, set task.layout.
An LJSpeech folder: metadata.csv with id|text or id|raw|normalised, and wavs/ID.wav.
A folder of audio with a .txt or .lab beside each clip; subfolders name the speakers.
A CSV, TSV, JSON lines or Parquet file with the columns audio, text and (optionally) speaker and split.
A Hugging Face dataset on disk, a NeMo manifest, or a folder of Kaldi, Common Voice, LibriTTS or VCTK.
Audio is WAV, FLAC, MP3 or Ogg, at any sample rate. `graftwork cut` turns long recordings into a corpus."""


def read_corpus(
    source: Source,
    settings: CorpusSettings,
    *,
    codes: bool = False,
    prefer_codes: bool = False,
    descriptions: bool = False,
) -> Iterator[Example]:
    """For `Task.read`. Bad rows are rejected. An example's values are:

    text, speaker          as typed; the speaker is "" where the corpus names none
    audio, rate, seconds   the clip's absolute path, own sample rate and length. Audio that the corpus holds as
                           bytes, or as part of a longer recording, is a file in the cache

    With `codes`, a row may have codes in place of audio. Its values then have `codes` and none of the last
    three: a list as it was given (ranges and shapes are for the caller to check), or the absolute path of a .npy
    file that holds integers. With `prefer_codes` too, code files beside a corpus's audio are used in its place.

    With `descriptions`, voices are described and not named: values have `voice_description`, and no speaker.
    """
    wanted = Wanted(not (settings.ignore_speakers or descriptions), codes, codes and prefer_codes, descriptions)
    rates: Counter[int] = Counter()
    mixed_down = 0
    text_of_sound: dict[int, int] = {}  # both as hashes, to save memory on a large corpus
    conflicting: list[str] = []
    overlong: list[str] = []
    speakers: dict[str, str] = {}  # where each speaker first occurs
    unwanted, left_out = _listed_ids(settings.leave_out), 0
    rows = _with_files(Reader(source, settings, wanted, Tree(source)))
    if descriptions:
        source.note(
            f"{source.path}: the prompt takes each row's voice_description, and no speaker. To use the speakers' names "
            "as descriptions, give their column that role with task.columns or task.layout."
        )
    for example, channels in in_parallel(functools.partial(_check_row, source, descriptions), rows):
        if isinstance(example, Problem):
            source.reject(example.place, example.cause)
            continue
        if unwanted and clip_id(example) in unwanted:
            left_out += 1
            continue
        if channels:
            rates[example.values["rate"]] += 1
            if example.values["seconds"] > _LONG_CLIP_SECONDS:
                overlong.append(example.place)
            text = hash(example.values["text"])
            if text_of_sound.setdefault(hash(example.group), text) != text:
                conflicting.append(example.place)
        if channels > 1:
            mixed_down += 1
        speakers.setdefault(example.values["speaker"], example.place)
        yield example
    if left_out:
        source.note(f"{source.path}: left out {left_out:,} of the {len(unwanted):,} clips in {settings.leave_out}")
    _warn_about_speaker_spellings(source, speakers)
    if conflicting:
        source.warn(
            f"{conflicting[0]}: an earlier row has the same sound with another text (such rows: {len(conflicting):,}). "
            "If these are parts of one recording, name the columns of their start and end, "
            "with task.columns or task.layout."
        )
    if overlong:
        source.warn(
            f"{overlong[0]}: the clip is longer than {_LONG_CLIP_SECONDS} seconds, which trains badly "
            f"(such rows: {len(overlong):,}). {CUT_IT}"
        )
    if mixed_down:
        source.note(f"{source.path}: clips with several channels ({mixed_down:,}) are mixed down to mono")
    if len(rates) > 1:
        counts = ", ".join(f"{count:,} at {rate} Hz" for rate, count in rates.most_common())
        source.note(f"{source.path}: clips differ in sample rate ({counts}); all are resampled to the model's")


def clip_id(example: Example) -> str:
    """A hash of the audio and the text. It survives a move of the corpus, and changes if the clip is corrected."""
    return _digest(example.group, example.values["text"].encode(errors="replace"))[:16]


def _listed_ids(path: Path | None) -> set[str]:
    ids = set()
    for place, line in Source(path).lines() if path and (not path.is_file() or path.stat().st_size) else ():
        try:
            ids.add(str(json.loads(line)["id"]))
        except (ValueError, KeyError, TypeError):
            cause = "task.leave_out takes the lines that `graftwork audit` wrote. Delete this one, or run it again."
            raise UserError(cause, place=place) from None
    return ids


def _warn_about_speaker_spellings(source: Source, speakers: dict[str, str]) -> None:
    """Such names are not merged: ids that differ only in letter case can belong to different people."""
    first_spellings: dict[str, str] = {}
    twice = []
    for name, place in speakers.items():
        plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold())
        if (first := first_spellings.setdefault(plain, name)) != name:
            twice.append(f'{place}: the speaker "{name}" is also spelt "{first}"')
    if twice:
        source.warn(
            f"{twice[0]}, and each spelling is trained as a voice of its own (such names: {len(twice):,}). "
            "If they are one person, use one spelling."
        )


def _with_files(reader: Reader) -> Iterator[tuple[Row, str]]:
    """Yield each row with the path of its audio or codes. The path is empty if the row names no file."""
    roots: dict[tuple[str, Path, tuple[str, ...]], Root] = {}
    try:
        for key, rows in itertools.groupby(reader.rows(reader.source.path), _root_key):
            _, folder, suffixes = key
            if not suffixes:  # rows that contain their audio need no root, and are too large to read ahead
                yield from ((row, "") for row in rows)
                continue
            first_rows = list(itertools.islice(rows, _ROWS_FOR_ROOT))
            if key not in roots:
                roots[key] = choose_root(folder, [(_file_name(row), row.speaker) for row in first_rows], suffixes)
            for row in itertools.chain(first_rows, rows):
                path = ""
                if name := _file_name(row):
                    path = roots[key].find(name, row.speaker) or roots[key].expected(name, row.speaker)
                    reader.tree.mark_as_read(Path(path))
                yield row, path
    except UserError:
        reader.tree.report_skipped()  # a skipped file may be the cause
        raise
    reader.tree.report_skipped()


def _root_key(row: Row) -> tuple[str, Path, tuple[str, ...]]:
    """Rows with the same key share a root. One list can have a root for its audio and another for its codes.

    The key is the list's file, its folder, and the extensions that the row's file may have. There are no extensions if
    the row contains the audio or the codes itself.
    """
    suffixes: tuple[str, ...] = ()
    if row.codes is None and isinstance(row.audio, str):
        suffixes = SUFFIXES
    elif isinstance(row.codes, str) and row.codes.lower().endswith(".npy"):
        suffixes = (".npy",)
    return row.place.rpartition(":")[0], row.folder, suffixes


def _file_name(row: Row) -> str:
    return str(row.audio if row.codes is None else row.codes)


def _check_row(source: Source, descriptions: bool, found: tuple[Row, str]) -> tuple[Example | Problem, int]:
    """Turn a row into an example, and count its channels (0 for codes). Several threads call this at once."""
    row, path = found
    if os.path.isfile(path):
        path = os.path.realpath(path)
    try:
        require_speech(row.text)
        if len(row.text) > MAX_TEXT:
            raise UserError(f"the text is longer than {MAX_TEXT:,} characters. {CUT_IT}")
        values, digest, channels = _audio(source, row, path) if row.codes is None else _precomputed_codes(row, path)
    except UserError as error:
        return Problem(row.place, str(error)), 0
    speaker = unicodedata.normalize("NFC", row.speaker)  # macOS stores an accent separately from its letter
    values |= {"text": row.text, "speaker": speaker}
    content = [digest, row.text, speaker]
    if descriptions:
        values["voice_description"] = row.voice_description
        if row.voice_description:
            content.append(row.voice_description)
    # The only clip with a letter or a speaker must not be held out, or the model would never see it.
    labels = [f"speaker {speaker}", *sorted(set(characters(row.text)))]
    return Example(values, row.place, row.split, group=digest, content=content, labels=labels), channels


def _audio(source: Source, row: Row, path: str) -> tuple[dict[str, Any], str, int]:
    """Decode the row's clip. Returns the example's values, a hash of the samples, and the number of channels."""
    name = path
    if isinstance(row.audio, bytes):
        path, name = _cached_file(source, row.audio), "the audio in this row"
    if not path:
        raise UserError("the row names no audio file. Fill in the path, or remove the row.")
    if (row.start or row.end is not None) and (part := cut(path, row.start, row.end, name)):
        path, name = _cached_file(source, part), f"the part of {name} from {row.start:g} seconds"
    samples, rate, channels = decode(path, name)
    return {"audio": path, "rate": rate, "seconds": len(samples) / rate}, _digest(rate, samples.tobytes()), channels


def _cached_file(source: Source, content: bytes) -> str:
    with _CACHE_LOCK:
        return str(source.as_file(content, ".audio"))


def _precomputed_codes(row: Row, path: str) -> tuple[dict[str, Any], str, int]:
    """The counterpart of `_audio` for a row that has codes."""
    codes = row.codes
    if path:
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise UserError(f"{path} is missing, or is not a NumPy array. Save the codes with numpy.save.") from None
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
            raise UserError(f"{path} does not hold one array of integers. Save the codes as integers.")
        codes = array.tolist()
    elif isinstance(codes, str):
        with suppress(ValueError, RecursionError):
            codes = json.loads(codes)
    if not isinstance(codes, list):
        raise UserError("the codes are not a list. Write [1, 2, 3], a list per codebook, or the path of a .npy file.")
    return {"codes": path or codes}, _digest("codes", json.dumps(codes, default=str).encode()), 0


def _digest(kind: object, content: bytes) -> str:
    return hashlib.sha256(f"{kind}:".encode() + content).hexdigest()
