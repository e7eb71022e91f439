"""Folders without a list: each clip has a transcript of its own, and subfolders name splits and speakers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graftwork import Source, UserError
from graftwork_audio.layouts import Layout, Row
from graftwork_audio.layouts.files import is_audio, split_within
from graftwork_audio.waves import SUFFIXES

TRANSCRIPTS = (".txt", ".lab", ".normalized.txt")
_NO_SPEAKER = re.compile(r"wavs?|audio|clips|data|recordings|wavs?[-_]?\d\d.*", re.IGNORECASE)


@dataclass(frozen=True)
class Clip:
    file: Path
    """The audio, or the codes if there is no audio."""
    transcript: Path | None
    codes: Path | None = None


class ClipFolder(Layout):
    """Transcripts beside the clips, as in LibriTTS; with a .npy of codes there too, as fish-speech keeps them."""

    form = "clips with transcripts beside them"
    where = "beside it"

    def recognises(self, path: Path) -> bool:
        return any(clip.transcript for clip in self._clips(path))

    def rows(self, path: Path) -> Iterator[Row]:
        clips = list(self._clips(path))
        labels = self._labels(path, [clip.file.parent for clip in clips])
        named = self._wanted.speakers and any(speaker for speaker, _ in labels.values())
        uses_codes = self._uses_codes(path, clips)
        self.source.note(f"{path}: {self.form}; subfolders name the speakers" if named else f"{path}: {self.form}")
        for clip in clips:
            file = clip.file
            speaker, split = labels[file.parent]
            place = f"{file}:1"
            try:
                if clip.transcript is None:
                    raise UserError(f"there is no {file.stem}.txt or {file.stem}.lab {self.where}. Add one.")
                if named and not speaker:
                    raise UserError("other clips lie in a folder named for their speaker. Move this one into one.")
                if uses_codes and clip.codes is None:
                    raise UserError(f"other clips have codes, but there is no {file.stem}.npy. Add it.")
                place = f"{clip.transcript}:1"
                place, text = self._text(clip.transcript, file)
            except UserError as error:
                self.source.reject(place, re.sub(rf"^{re.escape(str(clip.transcript))}(:\d+)?: ", "", str(error)))
            else:
                codes = clip.codes.name if clip.codes and (uses_codes or clip.codes == file) else None
                yield Row(place, file.parent, file.name, text, speaker, split, codes=codes)

    def _clips(self, folder: Path) -> Iterator[Clip]:
        for file, beside in self._tree.below(folder):
            transcript = next((beside[name] for end in TRANSCRIPTS if (name := file.stem + end) in beside), None)
            if is_audio(file):
                yield Clip(file, transcript, beside.get(f"{file.stem}.npy"))
            elif self._wanted.codes and transcript and file.suffix.lower() == ".npy" and _has_no_audio(file, beside):
                yield Clip(file, transcript, file)

    def _text(self, transcript: Path, clip: Path) -> tuple[str, str]:
        """The text's place in the transcript, and the text."""
        return f"{transcript}:1", " ".join(line.strip() for _, line in self.source.lines(transcript))

    def _uses_codes(self, folder: Path, clips: list[Clip]) -> bool:
        """Whether to read .npy files instead of the audio beside them. Arrays of floats are features, not codes."""
        first = next((clip.codes for clip in clips if clip.codes and is_audio(clip.file)), None)
        if first is None or not self._wanted.codes or not _holds_integers(first):
            return False
        if self._wanted.prefers_codes:
            self.source.note(f"{folder}: the .npy files are read as codes. task.codec=NAME encodes the audio.")
        else:
            self.source.warn(f"{folder}: the .npy files beside the audio are unused, as the run's codec encodes it.")
        return self._wanted.prefers_codes

    def _labels(self, root: Path, folders: list[Path]) -> dict[Path, tuple[str, str | None]]:
        """The speaker and the split that each folder's path names."""
        folder_parts = {folder: folder.relative_to(root).parts for folder in folders}
        depth = _depth_of_splits(list(folder_parts.values()))
        labels: dict[Path, tuple[str, str | None]] = {}
        below = set()
        for folder, parts in folder_parts.items():
            if depth is not None:
                split, parts = split_within(parts[depth]), parts[depth + 1 :]
            elif parts and (split := Source.split_named(parts[0])):
                parts = parts[1:]
            else:
                split = None
            names = _speaker_names(parts)
            labels[folder] = (names[0] if names else ""), split
            below.update(names[1:2])
        speakers = {speaker for speaker, _ in labels.values()}
        if self._wanted.speakers and len(speakers) == 1 and len(below) > 1:
            self.source.warn(
                f'{root}: all clips are taken to be by "{min(speakers)}". If its subfolders '
                f"({', '.join(sorted(below)[:3])}) are the speakers, give that folder as --data."
            )
        return labels


class Vctk(ClipFolder):
    """The transcripts have a tree of their own: txt/p225/p225_001.txt for wav48/p225/p225_001.wav."""

    form = "clips with transcripts in a folder of their own"
    where = "in the folder of transcripts"

    def _clips(self, folder: Path) -> Iterator[Clip]:
        inner = self._tree.subfolders(folder)
        texts = next((each for each in inner if each.name.lower() in ("txt", "text", "texts", "transcripts")), None)
        if texts is None:
            return
        sounds = [each for each in inner if any(is_audio(file) for file, _ in self._tree.below(each))]
        if len(sounds) > 1:
            raise UserError(f"{folder}: {sounds[0].name} and {sounds[1].name} both hold audio. Move one elsewhere.")
        for file, beside in self._tree.below(sounds[0]) if sounds else ():
            # Release 0.92 has each sentence from two microphones.
            if file.stem.endswith("_mic2") and file.stem.removesuffix("2") + "1" + file.suffix.lower() in beside:
                self.source.warn(f"{folder}: the _mic2 clips are unused, as they repeat the _mic1 ones.")
            elif is_audio(file):
                place, stem = texts / file.parent.relative_to(sounds[0]), re.sub(r"_mic[12]$", "", file.stem)
                transcripts = (place / f"{stem}{end}" for end in TRANSCRIPTS)
                yield Clip(file, next(filter(self._tree.has, transcripts), None))

    def _labels(self, root: Path, folders: list[Path]) -> dict[Path, tuple[str, str | None]]:
        return super()._labels(root / folders[0].relative_to(root).parts[0], folders)


class LibriSpeech(ClipFolder):
    """Each chapter's folder has one file *.trans.txt, with lines of a clip's name, a space and its text."""

    form = "clips with a .trans.txt in each folder"
    where = "beside it, and no .trans.txt"
    _last_read: Path | None = None

    def _clips(self, folder: Path) -> Iterator[Clip]:
        for file, beside in self._tree.below(folder):
            if is_audio(file):
                yield Clip(file, beside.get(f"{file.stem.rpartition('-')[0]}.trans.txt"))

    def _text(self, transcript: Path, clip: Path) -> tuple[str, str]:
        if transcript != self._last_read:  # a chapter's clips come one after another
            lines = ((place, line.strip().partition(" ")) for place, line in self.source.lines(transcript))
            self._texts = {name: (place, text.strip()) for place, (name, _, text) in lines}
            self._last_read = transcript
        if clip.stem not in self._texts:
            raise UserError(f"there is no line for {clip.name}. Add one, or remove the clip.")
        return self._texts[clip.stem]


def _speaker_names(parts: Sequence[str]) -> list[str]:
    return [part for part in parts if not _NO_SPEAKER.fullmatch(part)]


def _depth_of_splits(folder_parts: list[tuple[str, ...]]) -> int | None:
    """The depth at which all folders have names like `train-clean-100`. A single `test_voice` is a speaker."""
    for depth in range(min(map(len, folder_parts), default=0)):
        names = {parts[depth] for parts in folder_parts}
        splits = set(map(split_within, names))
        has_speakers = all(_speaker_names(parts[depth + 1 :]) for parts in folder_parts)
        if None not in splits and (has_speakers or (depth == 0 and "train" in splits and len(splits) > 1)):
            return depth
        if len(names) > 1:  # only the one folder that an archive unpacks into may lie above the splits
            break
    return None


def _has_no_audio(codes: Path, beside: dict[str, Path]) -> bool:
    return not any(codes.stem + suffix in beside for suffix in SUFFIXES)


def _holds_integers(file: Path) -> bool:
    try:
        return bool(np.load(file, mmap_mode="r", allow_pickle=False).dtype.kind in "iu")
    except (OSError, ValueError, EOFError, AttributeError):
        return False
