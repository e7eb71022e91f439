"""The corpus folder.

No clip is ever overwritten. New clips are added first, then metadata.jsonl is switched to them in one step, and only
then are the old ones deleted. So the list always fits its clips, wherever the command is stopped.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from anyascii import anyascii

from graftwork import OutputFolder, UserError, atomic
from graftwork_audio.cutting.metadata import Metadata, Row, as_bytes, as_line
from graftwork_audio.cutting.recording import Span
from graftwork_audio.cutting.state import State, span_of
from graftwork_audio.layouts.files import CUT_STATE

log = logging.getLogger("graftwork")

NOT_HEARD = "text not heard: no clip says this"
_METADATA, _LEFT_OUT = "metadata.jsonl", "left_out.jsonl"
_CLIPS = "wavs"
_GIVEN = f"{CUT_STATE}/given.jsonl"
"""The rows that cut last wrote to metadata.jsonl, without the user's edits."""


class NewClip(NamedTuple):
    span: Span
    text: str
    speaker: str
    sound: bytes


def holds_clips(folder: Path) -> bool:
    return folder.name == _CLIPS and (folder.parent / CUT_STATE).is_dir()


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.states: dict[str, State] = {}
        self._output = OutputFolder(folder, "cut", marker=CUT_STATE)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._output:
            files = sorted((self.folder / CUT_STATE).glob("[!.]*.json"))
            self.states = {state.digest: state for state in map(State.load, files)}
            if not (self.folder / _GIVEN).exists():
                self._start_records()
            self._metadata = self._read_metadata()
            if not self._metadata.digest and not any(map(self._exists, self.rows("clips"))):  # as after `rm corpus/*`
                for state in self.states.values():
                    state.cut_with, state.clips = "", []
                    self.save(state)
                self._write(_GIVEN, b"")
            yield

    def state(self, digest: str, recording: Path) -> State:
        """The state of the recording with this digest. Recordings are identified by their content, so they may move."""
        path = ascii(str(recording.resolve()))
        state = self.states.setdefault(digest, State(digest=digest, path=path))
        if state.path != path:
            state.path = path
            self.save(state)
        return state

    def save(self, state: State) -> None:
        self._write(f"{CUT_STATE}/{state.digest}.json", json.dumps(state.model_dump()).encode())

    def rows(self, kind: str) -> list[Row]:
        """The `clips` or the `left_out` of all recordings."""
        return [row for state in sorted(self.states.values(), key=lambda s: s.path) for row in getattr(state, kind)]

    def unrecorded_clips(self, state: State) -> list[Row]:
        """The clips that the first release wrote, whose hashes it did not record."""
        return [clip for clip in state.clips if clip["audio"] not in self._output.names and self._exists(clip)]

    def record(self, clip: Row, sound: bytes) -> None:
        """Record the hash of the audio that cut once wrote for one of `unrecorded_clips`."""
        self._output.adopt({clip["audio"]: hashlib.sha256(sound).hexdigest()})

    def write_clips(self, state: State, recording: Path, clips: Iterable[NewClip]) -> list[Row]:
        """Add the files of a recording's new clips. Returns its clips from now on.

        An earlier clip with the same times keeps its file. One that the user has edited stays in any case, and new
        clips that overlap it are dropped: they would repeat its speech, or bring back what the user removed.
        """
        earlier = {span_of(clip): clip for clip in state.clips}
        edited = {span: clip for span, clip in earlier.items() if self._is_edited(clip)}
        edited_spans, taken = sorted(edited), {clip["audio"] for clip in state.clips}
        written: dict[Span, Row] = {}
        has_clips = False
        with self._output.draft() as draft:
            for clip in clips:
                has_clips = True
                if clip.span in earlier:
                    audio = earlier[clip.span]["audio"]
                elif clip.span.overlaps_any(edited_spans):
                    continue
                else:
                    audio = self._free_name(recording, state, clip, taken)
                    (draft / _CLIPS).mkdir(exist_ok=True)
                    (draft / audio).write_bytes(clip.sound)
                row = {"audio": audio, "text": clip.text, "speaker": clip.speaker, "seconds": clip.span.seconds}
                written[clip.span] = row
            if earlier and not has_clips:
                raise UserError("this time no clip is good enough, so its earlier clips stay.", place=str(recording))
            self._output.publish(draft)
        if staying := len(edited.keys() - written.keys()):
            log.info("%s: clips that you edited or deleted (%d) are not cut again.", recording, staying)
        return [row for _, row in sorted((edited | written).items())]

    def withdraw(self, state: State, recording: Path) -> None:
        """Take a recording's clips out of the corpus, except for those that the user has edited."""
        edited = [clip for clip in state.clips if self._is_edited(clip)]
        log.info(
            "%s: %d clips of its earlier version are removed; those that you edited or deleted (%d) stay so.",
            recording,
            len(state.clips) - len(edited),
            len(edited),
        )
        if self.unrecorded_clips(state):
            log.warning(
                "An earlier release wrote them, and kept no record that would show your changes. "
                "So they are only taken off the list. Delete %s yourself if you do not need them.",
                self.folder / _CLIPS / f"*-{state.digest[:8]}-*.wav",
            )
        state.cut_with, state.clips, state.left_out, state.said = "", edited, [], []
        self.save(state)

    def update_metadata(self) -> list[Row]:
        """Bring the list up to date, then delete the clips that are no longer used. Returns cut's clips in the list."""
        clips = {clip["audio"]: clip for clip in self.rows("clips")}
        wanted = {audio: _listed(clip) for audio, clip in clips.items() if self._exists(clip)}
        metadata = self._read_metadata()  # again, as hours may have passed
        lines = metadata.merged(wanted)
        if lines != metadata.lines:
            if metadata.digest:  # its edits are in the new list, so this version may be replaced
                self._output.adopt({_METADATA: metadata.digest})
            self._output.write(_METADATA, as_bytes(line for line, _ in lines))
        self._write(_GIVEN, _json_lines(wanted.values()))

        values = (value for _, row in lines for value in row.values() if isinstance(value, str))
        mentioned = {f"{_CLIPS}/{os.path.basename(value)}" for value in values}
        unused = self._output.names - clips.keys() - mentioned
        self._output.remove(name for name in unused if name.startswith(f"{_CLIPS}/"))
        if deleted := len(clips) - len(wanted):
            log.info("Clips that you deleted (%d) are not written again. To get them back, use a new --out.", deleted)
        return [clips[audio] | row for _, row in lines if (audio := str(row.get("audio"))) in wanted]

    def write_left_out(self, rows: Iterable[Row]) -> Path:
        """If the user has edited the report, the new one gets a number."""
        names = itertools.chain([_LEFT_OUT], (f"left_out-{number}.jsonl" for number in itertools.count(2)))
        name = next(name for name in names if not os.path.lexists(self.folder / name) or self._output.owns(name))
        self._output.write(name, _json_lines(rows))
        return self.folder / name

    def _exists(self, clip: Row) -> bool:
        return os.path.lexists(self.folder / clip["audio"])

    def _is_edited(self, clip: Row) -> bool:
        audio = clip["audio"]
        is_modified = audio in self._output.names and not self._output.owns(audio)
        return is_modified or not self._exists(clip) or self._metadata.is_edited(audio)

    def _free_name(self, recording: Path, state: State, clip: NewClip, taken: Collection[str]) -> str:
        """The name tells where the clip is from: the recording, and the start in milliseconds."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", anyascii(recording.stem))[:40]
        stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        names = (f"{_CLIPS}/{each}-{state.digest[:8]}-{round(1000 * clip.span.start):08}.wav" for each in stems)
        return next(name for name in names if name not in taken and _is_free_or_same(self.folder / name, clip.sound))

    def _read_metadata(self) -> Metadata:
        file = self.folder / _GIVEN
        try:
            given = {row["audio"]: row for row in map(json.loads, file.read_bytes().splitlines())}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError("it is damaged. Delete it, and run the command again.", place=str(file)) from error
        return Metadata(self.folder / _METADATA, given)

    def _write(self, name: str, content: bytes) -> None:
        with atomic(self.folder / name) as partial:
            partial.write_bytes(content)

    def _start_records(self) -> None:
        """For a new corpus, or one of the first release, which only kept a hash of each list that it wrote."""
        given = [_listed(clip) for clip in self.rows("clips")]
        digest = hashlib.sha256(_json_lines(given)).hexdigest()[:16]
        if not (self.folder / CUT_STATE / f"{digest}.written").exists():  # it was stopped before it listed everything
            present = Metadata(self.folder / _METADATA, {}).rows_by_audio
            listed = [state for state in self.states.values() if any(clip["audio"] in present for clip in state.clips)]
            given = [_listed(clip) for state in listed for clip in state.clips]
        report = self.folder / _LEFT_OUT
        if report.is_file() and _is_report_of(content := report.read_bytes(), self.rows("left_out")):
            self._output.adopt({_LEFT_OUT: hashlib.sha256(content).hexdigest()})
        self._write(_GIVEN, _json_lines(given))


def _json_lines(rows: Iterable[Row]) -> bytes:
    return as_bytes(map(as_line, rows))


def _listed(clip: Row) -> Row:
    return {key: clip[key] for key in ("audio", "text", "speaker")}


def _is_free_or_same(file: Path, sound: bytes) -> bool:
    """An interrupted cut may already have written this very file."""
    return not os.path.lexists(file) or (file.is_file() and not file.is_symlink() and file.read_bytes() == sound)


def _is_report_of(content: bytes, doubtful: Iterable[Row]) -> bool:
    """Whether left_out.jsonl is unedited: it has exactly these rows, and any for bad recordings and unheard text."""
    string = rb'"(?:[^"\\]|\\.)*+"'
    unusable = rb'\{"recording": %s, "reason": %s\}\n' % (string, string)
    unheard = rb'\{"transcript": %s, "reason": "%s", "text": %s\}\n' % (string, NOT_HEARD.encode(), string)
    others = [line for line in content.splitlines(keepends=True) if not re.fullmatch(unusable + b"|" + unheard, line)]
    return b"".join(others) == _json_lines(doubtful)
