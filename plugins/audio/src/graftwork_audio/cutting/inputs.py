"""Finds the recordings, and each one's speaker and subtitles or transcript."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graftwork import Source, UserError
from graftwork_audio.cutting.output import holds_clips
from graftwork_audio.layouts.files import Tree, is_recording, look_into

log = logging.getLogger("graftwork")

SUBTITLES = (".srt", ".vtt")
_TEXTS = (*SUBTITLES, ".txt")
_NO_TRANSCRIPT = re.compile(r"readme|licen[cs]e|copying|notes?\b", re.IGNORECASE)
UNNAMED = "speaker"


@dataclass(frozen=True)
class Input:
    recording: Path
    text: Path | None
    speaker: str
    is_speaker_given: bool
    """If so, it overrides the speakers that subtitles name."""


def find_inputs(paths: Sequence[Path], transcript: Path | None, speaker: str | None, follow_links: bool) -> list[Input]:
    for path in paths:
        if not path.exists():
            raise UserError("there is no such file or folder. Check the path.", place=str(path))
        if path.suffix.lower() in _TEXTS and path.is_file():
            raise UserError("this is a text. Name the recording, and give this with --transcript.", place=str(path))
    named_texts = {} if transcript else _texts_of_named([path for path in paths if not path.is_dir()], follow_links)
    inputs: dict[Path, Input] = {}
    for path in paths:
        recordings, texts = [path], named_texts
        if path.is_dir():
            recordings, texts = _read_folder(path, follow_links, with_texts=not transcript)
        for file in recordings:
            folders = file.relative_to(path).parts[:-1]
            name = speaker or (folders[0] if folders else UNNAMED)
            inputs.setdefault(file.resolve(), Input(file, transcript or texts.get(file), name, bool(speaker)))
    if transcript and transcript.suffix.lower() in SUBTITLES and len(inputs) > 1:
        raise UserError(
            f"subtitles fit one recording, and there are {len(inputs)}. "
            "Put each recording's subtitles beside it, with the same name.",
            place=f"--transcript {transcript}",
        )
    return list(inputs.values())


def _read_folder(top: Path, follow_links: bool, with_texts: bool) -> tuple[list[Path], dict[Path, Path]]:
    """Its recordings, and the text of each that has one."""
    source = Source(top, follow_links=follow_links)
    tree = Tree(source)
    found = _by_folder([file for file, _ in tree.below(top) if is_recording(file)])
    tree.report_skipped()
    source.raise_problems()
    recordings: list[Path] = []
    texts: dict[Path, Path] = {}
    for folder, files in found.items():
        if holds_clips(folder):
            log.info("Skipped %s: these are clips that cut wrote.", folder)
            continue
        recordings += files
        if with_texts:
            texts |= _texts(tree.files(folder), set(files), may_share=True)
    if not recordings:
        raise UserError("it holds no recording, such as a WAV, MP3, M4A or Ogg file. Check the path.", place=str(top))
    return sorted(recordings), texts


def _texts_of_named(recordings: Sequence[Path], follow_links: bool) -> dict[Path, Path]:
    """The texts of recordings that the user named one by one."""
    texts: dict[Path, Path] = {}
    for folder, named in _by_folder(recordings).items():
        entries, skipped = look_into(folder, follow_links)
        for path, reason in skipped.items():
            if path.suffix.lower() in _TEXTS and not path.name.startswith("."):
                log.warning("Skipped %s: %s.", path, reason)
        files = dict.fromkeys([*filter(os.path.isfile, entries), *named])
        texts |= _texts(list(files), set(named), may_share=False)
    return texts


def _by_folder(files: Sequence[Path]) -> dict[Path, list[Path]]:
    folders: dict[Path, list[Path]] = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return folders


def _texts(files: Sequence[Path], wanted: set[Path], may_share: bool) -> dict[Path, Path]:
    """Match texts to recordings by name. If the folder has exactly one other .txt, the other recordings share it."""
    recordings = [file for file in files if is_recording(file) or file in wanted]
    owners = {name.lower(): file for file in recordings for name in (file.stem, file.name)}
    texts_of: dict[Path, list[Path]] = {file: [] for file in recordings}
    unmatched = []
    for text in (file for file in files if file.suffix.lower() in _TEXTS):
        without_language = re.sub(r"\.[a-z]{2,3}(-\w+)?$", "", stem := text.stem.lower())  # talk.en.srt
        if owner := owners.get(stem) or owners.get(without_language):
            texts_of[owner].append(text)
        elif not _NO_TRANSCRIPT.match(stem):
            unmatched.append(text)
    without_text = [file for file in recordings if not texts_of[file]]
    if len(unmatched) == 1 and (len(recordings) == 1 or (may_share and unmatched[0].suffix.lower() == ".txt")):
        texts_of |= dict.fromkeys(without_text, unmatched)
    elif unmatched and wanted.intersection(without_text):
        log.warning(
            "%s is not used. To use it, give it the name of its recording, or give it with --transcript.", unmatched[0]
        )
    return {file: _preferred(file, texts_of[file]) for file in recordings if file in wanted and texts_of[file]}


def _preferred(recording: Path, texts: Sequence[Path]) -> Path:
    kind = min((text.suffix.lower() for text in texts), key=_TEXTS.index)
    best, *others = (text for text in texts if text.suffix.lower() == kind)
    if others:
        cause = f"both {best.name} and {others[0].name} could be its text. Move one away, or choose with --transcript."
        raise UserError(cause, place=str(recording))
    return best
