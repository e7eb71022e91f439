"""Which recordings there are, who speaks in each, and where its words are written."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from graftwork import UserError
from graftwork_audio.cutting.output import is_corpus
from graftwork_audio.files import entries, is_recording, walk

log = logging.getLogger("graftwork")

SUBTITLES = (".srt", ".vtt")
_TEXTS = (*SUBTITLES, ".txt")
_NO_TRANSCRIPT = re.compile(r"readme|licen[cs]e|copying|notes?\b", re.IGNORECASE)
_UNNAMED = "speaker"


@dataclass(frozen=True)
class Input:
    recording: Path
    text: Path | None
    speaker: str
    is_speaker_given: bool
    """Then it holds even where subtitles name others."""


def find_inputs(paths: Sequence[Path], transcript: Path | None, speaker: str | None) -> list[Input]:
    inputs: dict[Path, Input] = {}
    for path in paths:
        if not path.exists():
            raise UserError("there is no such file or folder. Check the path.", place=str(path))
        if path.suffix.lower() in _TEXTS and path.is_file():
            raise UserError("this is a text. Name the recording, and give this with --transcript.", place=str(path))
        if not (recordings := list(_recordings(path)) if path.is_dir() else [path]):
            raise UserError(
                "it holds no recording, such as a WAV, MP3, M4A or Ogg file. Check the path.", place=str(path)
            )
        texts = {} if transcript else _texts(recordings, whole_folders=path.is_dir())
        for file in recordings:
            folders = file.relative_to(path).parts[:-1]
            name = speaker or (folders[0] if folders else _UNNAMED)
            inputs.setdefault(file.resolve(), Input(file, transcript or texts.get(file), name, bool(speaker)))
    if transcript and transcript.suffix.lower() in SUBTITLES and len(inputs) > 1:
        raise UserError(
            f"subtitles fit one recording, and there are {len(inputs)}. Put each one's beside it, under its name.",
            place=f"--transcript {transcript}",
        )
    return list(inputs.values())


def _recordings(folder: Path) -> Iterator[Path]:
    for file, _ in walk(folder):
        if is_recording(file) and not is_corpus(file.parent.parent):
            yield file


def _texts(recordings: Sequence[Path], whole_folders: bool) -> dict[Path, Path]:
    """A recording's text has its name. Failing that, a folder's only other .txt is that of all its recordings."""
    texts, wanted = dict[Path, Path](), set(recordings)
    for folder in dict.fromkeys(file.parent for file in recordings):
        files = [file for file in entries(folder) if file.is_file()]
        here = [file for file in files if is_recording(file) or file in wanted]
        owners = {name.lower(): file for file in here for name in (file.stem, file.name)}
        own: dict[Path, list[Path]] = {file: [] for file in here}
        spare = []
        for text in (file for file in files if file.suffix.lower() in _TEXTS):
            without_language = re.sub(r"\.[a-z]{2,3}(-\w+)?$", "", stem := text.stem.lower())  # talk.en.srt
            if owner := owners.get(stem) or owners.get(without_language):
                own[owner].append(text)
            elif not _NO_TRANSCRIPT.match(stem):
                spare.append(text)
        lacking = [file for file in here if not own[file]]
        if len(spare) == 1 and (len(here) == 1 or (whole_folders and spare[0].suffix.lower() == ".txt")):
            own |= dict.fromkeys(lacking, spare)
        elif spare and wanted.intersection(lacking):
            log.warning("%s is not used. To use it, name it as its recording, or give it with --transcript.", spare[0])
        texts |= {file: _best(file, own[file]) for file in here if file in wanted and own[file]}
    return texts


def _best(recording: Path, texts: Sequence[Path]) -> Path:
    kind = min((text.suffix.lower() for text in texts), key=_TEXTS.index)
    best, *others = (text for text in texts if text.suffix.lower() == kind)
    if others:
        cause = f"both {best.name} and {others[0].name} could be its text. Move one away, or choose with --transcript."
        raise UserError(cause, place=str(recording))
    return best
