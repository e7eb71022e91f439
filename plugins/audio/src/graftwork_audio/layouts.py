"""The layouts of speech corpora: lists, record files and folders. No audio is opened here."""

from __future__ import annotations

import csv
import difflib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graftwork import Source, UserError
from graftwork_audio.waves import SUFFIXES

_ROLES = {
    "audio": [
        "audio",
        "path",
        "file",
        "file_name",
        "filename",
        "audio_path",
        "audio_file",
        "audio_filepath",
        "wav",
        "wav_path",
        "wav_filename",
    ],
    "text": ["text", "transcript", "transcription", "sentence"],
    "speaker": ["speaker", "speaker_id", "speaker_name", "client_id"],
}
_LAYOUTS = {"plain": "path|text", "speakers": "path|speaker|text", "ljspeech": "id|raw|normalised"}
_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet")
_TRANSCRIPTS = (".txt", ".lab", ".normalized.txt")
_NO_SPEAKERS = {"wav", "wavs", "audio", "clips", "data", "recordings"}
_SAMPLE = 2000


@dataclass(frozen=True)
class Row:
    """One clip as the corpus lists it. `audio` is as typed, and relative to `folder`."""

    place: str
    folder: Path
    audio: str
    text: str
    speaker: str = ""
    split: str | None = None
    codes: Any = None


def read_rows(source: Source, layout: str, columns: Mapping[str, str], codes: bool) -> Iterator[Row]:
    path = source.path
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise UserError(f"{path}:1: this is one recording. Give its folder, or a list with lines of path|text.")
    lists = _lists_in(path) if path.is_dir() else {path: None}
    if not lists:
        yield from _folder_rows(source)
    for file, split in lists.items():
        separator = None if columns else _list_separator(source, file, layout)
        rows = _list_rows(source, file, separator, layout) if separator else _record_rows(source, file, columns, codes)
        yield from (replace(row, split=split) for row in rows)


def _lists_in(folder: Path) -> dict[Path, str | None]:
    """A folder's metadata file; or else its train, val and test lists, with their splits."""
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot read ({error.strerror}). Check the folder's permissions.") from error
    clips = {file.stem for file in files if file.suffix.lower() in SUFFIXES}
    named = {file: Path(file.name.lower().removesuffix(".gz")) for file in files if file.stem not in clips}
    stems = {file: name.stem for file, name in named.items() if name.suffix in _LIST_SUFFIXES}
    lists: dict[Path, str | None] = {file: None for file, stem in stems.items() if stem == "metadata"}
    if not lists and "train" in stems.values():
        lists = {file: split for file, stem in stems.items() if (split := Source.split_named(stem))}
    if len(set(lists.values())) < len(lists):
        raise UserError(f"{folder}: it holds {', '.join(file.name for file in lists)}. Name the list that you mean.")
    return lists


# Lists without a header


def _list_separator(source: Source, path: Path, layout: str) -> str | None:
    """`None` for a record file: JSON, Parquet, or a table with a header."""
    if not (lines := [line.strip() for line in source.head(path)]):
        return None
    for line in lines[:20]:
        cells = {re.sub(r"[\s\-]+", "_", cell.strip(' "').casefold()) for cell in re.split(r"[|\t,;]", line)}
        if cells.intersection(_ROLES["text"]) and cells.intersection([*_ROLES["audio"], "id", "codes"]):
            return None
    ending = "|".join(map(re.escape, SUFFIXES))
    for separator in "|\t;,":
        sign = re.compile(rf'[^|\t]*?({ending})"?\s*{re.escape(separator)}', re.IGNORECASE)
        if sign.match(lines[0]) or 2 * sum(bool(sign.match(line)) for line in lines) >= len(lines):
            # Clips from the second line on: the first is a header with names of its own.
            return None if layout == "auto" and _is_header(lines, separator, sign) else separator
    return next((each for each in "|\t" if 2 * sum(each in line for line in lines) >= len(lines)), None)


def _is_header(lines: list[str], separator: str, sign: re.Pattern[str]) -> bool:
    cells = [cell.strip(' "') for cell in lines[0].split(separator)]
    return not sign.match(lines[0]) and len(cells) > 1 and all(re.fullmatch(r"[^\W\d]+( \w+)?", c) for c in cells)


def _cells(line: str, separator: str) -> list[str]:
    """Between bars and tabs a quote is text, unless it plainly follows a spreadsheet's rules."""
    cells = line.split(separator)
    if '"' in line:
        quoted = rf'"(?:[^"]|"")*"|[^"{re.escape(separator)}]*'
        regular = re.fullmatch(rf"(?:(?:{quoted}){re.escape(separator)})*(?:{quoted})", line)
        if regular and len(line) < csv.field_size_limit():
            parsed = next(csv.reader([line], delimiter=separator))
            if separator in ",;" or line.startswith('"') or '""' in line or len(parsed) < len(cells):
                cells = parsed
    while len(cells) > 2 and not cells[-1].strip():
        cells.pop()
    return cells


def _list_rows(source: Source, path: Path, separator: str, chosen: str) -> Iterator[Row]:
    def is_title(row: tuple[str, list[str]]) -> bool:
        place, (first, *rest) = row
        names_clip = any(suffix in first.lower() for suffix in SUFFIXES)
        # Words, unlike an id. Excel writes the line sep=.
        if names_clip or "".join(rest).strip() or not (" " in first.strip() or first.startswith("sep=")):
            return False
        source.warn(f'{place}: "{first[:40]}" is taken for a title, and passed over.')
        return True

    def table() -> Iterator[tuple[str, list[str]]]:
        rows = ((place, _cells(line, separator)) for place, line in source.lines(path))
        return itertools.dropwhile(is_title, ((place, cells) for place, cells in rows if "".join(cells).strip()))

    layout = chosen
    if layout == "auto":
        layout = _guess_layout(path, [[c.strip() for c in cells] for _, cells in itertools.islice(table(), _SAMPLE)])
    form, width = _LAYOUTS[layout].replace("|", separator), 2 if layout == "plain" else 3
    source.note(f"{path}: a list of {form}")
    for place, cells in table():
        if len(cells) > width and (chosen == "auto" or layout == "ljspeech"):
            mend = f"If {separator} belongs to the text, set task.layout={layout}."
            source.reject(
                place,
                f"the line has {len(cells)} fields, not {form}. {'Remove one.' if layout == 'ljspeech' else mend}",
            )
        elif len(cells) < 2:
            source.reject(place, f"the line is not {form}. Complete or remove it.")
        elif layout != "speakers":
            text = cells[-1] if layout == "ljspeech" else separator.join(cells[1:])
            yield Row(place, path.parent, cells[0].strip(), text.strip())
        elif not cells[1].strip():
            source.reject(place, "the speaker is empty. Fill it in.")
        else:
            yield Row(place, path.parent, cells[0].strip(), separator.join(cells[2:]).strip(), cells[1].strip())


def _guess_layout(path: Path, rows: list[list[str]]) -> str:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    width = min(widths, key=lambda each: (-widths[each], each), default=2)
    pairs = [(cells[1], cells[2]) for cells in rows if len(cells) == 3]
    alike = sum(_alike(*pair) for pair in pairs[:200]) > len(pairs[:200]) / 2
    if alike and width <= 3:
        return "ljspeech"
    if width == 2:
        return "plain"
    if width == 3 and _holds_speakers(pairs):
        return "speakers"
    choices = ", ".join(f"task.layout={name} for {form}" for name, form in _LAYOUTS.items())
    raise UserError(
        f"{path}:1: it is not clear what the {width} columns are. Set {choices}; "
        "or add a header that names the columns audio, text and speaker."
    )


def _alike(raw: str, normalised: str) -> bool:
    words = [re.findall(r"\w+", text[:400].casefold()) for text in (raw, normalised)]
    return difflib.SequenceMatcher(None, words[0], words[1]).ratio() > (0.5 if len(words[0]) < 3 else 0.3)


def _holds_speakers(pairs: list[tuple[str, str]]) -> bool:
    """Whether the first of each pair is a name, and the second a text."""
    names, texts = {name for name, _ in pairs}, {text for _, text in pairs}
    if any(len(name.split()) > 4 or name.endswith((".", "!", "?", "。")) for name in names):
        return False
    words = all(" " not in text for text in texts)
    if any(" " in name for name in names) and (len(names) == len(pairs) or (words and len(texts) < len(names))):
        return False
    if all(map(str.isdecimal, texts)) and not any(map(str.isdecimal, names)):
        return len(names) <= len(texts)  # else these are words with numbered speakers
    # One figure for each word is raw and normalised text.
    return not (words and all(map(str.isdecimal, names)) and 2 < len(names) == len(texts) == len(set(pairs)))


# Record files


def _record_rows(source: Source, path: Path, chosen: Mapping[str, str], codes: bool) -> Iterator[Row]:
    roles = _ROLES | ({"codes": ["codes"]} if codes else {})
    records = source.records(path, known=[*itertools.chain(*roles.values()), *chosen.values(), "id"])
    has_codes = codes and ("codes" in chosen or "codes" in records.columns)
    if not has_codes and "codes" not in records.columns and not set(records.columns).intersection(roles["audio"]):
        roles["audio"] = [*roles["audio"], "id"]
    column = records.match(roles, required=["text"] if has_codes else ["audio", "text"], chosen=chosen)
    named = "speaker" in column and any(record.get(column["speaker"]) not in (None, "") for record in records)
    for record in records:
        audio = record.get(column.get("audio", ""))
        try:
            # The datasets library writes an object with a path.
            audio = record.as_text(audio.get("path") if isinstance(audio, Mapping) else audio, "audio")
            text, speaker = record.text(column["text"]), record.text(column.get("speaker"))
        except UserError as error:
            source.reject(record.place, str(error).removeprefix(f"{record.place}: "))
            continue
        if named and not speaker:
            source.reject(record.place, "the speaker is empty, though other rows have one. Fill it in.")
            continue
        ready = record.get(column["codes"]) if has_codes else None
        yield Row(record.place, path.parent, audio, text, speaker, codes=None if ready == "" else ready)


# Folders of clips with their transcripts


def _folder_rows(source: Source) -> Iterator[Row]:
    clips = list(_clips_under(source.path, set()))
    if not any(transcript for _, transcript in clips):
        raise UserError(
            f"{source.path}: the folder has no metadata.csv, no train.txt, and no audio with a .txt or .lab beside it. "
            "Name the list of your clips, or see `graftwork show` for the formats."
        )
    labels = {clip: _folder_labels(clip.relative_to(source.path).parts[:-1]) for clip, _ in clips}
    named = any(speaker for speaker, _ in labels.values())
    source.note(f"{source.path}: clips with transcripts beside them{'; subfolders name the speakers' * named}")
    for clip, transcript in clips:
        speaker, split = labels[clip]
        if transcript is None:
            source.reject(f"{clip}:1", f"there is no {clip.stem}.txt or {clip.stem}.lab beside it. Add one.")
        elif named and not speaker:
            source.reject(f"{clip}:1", "other clips lie in a folder named for their speaker. Move this one into one.")
        else:
            try:
                text = " ".join(line.strip() for _, line in source.lines(transcript))
            except UserError as error:
                source.reject(f"{transcript}:1", re.sub(rf"^{re.escape(str(transcript))}(:\d+)?: ", "", str(error)))
                continue
            yield Row(f"{transcript}:1", clip.parent, clip.name, text, speaker, split)


def _folder_labels(parts: tuple[str, ...]) -> tuple[str, str | None]:
    """The speaker and the split that the folders above a clip name."""
    split = Source.split_named(parts[0]) if parts else None
    return next((part for part in parts[bool(split) :] if part.lower() not in _NO_SPEAKERS), ""), split


def _clips_under(folder: Path, seen: set[str]) -> Iterator[tuple[Path, Path | None]]:
    """Each clip with its transcript, in order of name. `seen` ends loops of links."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise UserError(f"{folder}: cannot read ({error.strerror}). Check the folder's permissions.") from error
    by_name = {entry.stem + entry.suffix.lower(): entry for entry in entries}
    for entry in entries:
        if entry.is_dir():
            yield from _clips_under(entry, seen)
        elif entry.suffix.lower() in SUFFIXES:
            yield entry, next((by_name[name] for end in _TRANSCRIPTS if (name := entry.stem + end) in by_name), None)
