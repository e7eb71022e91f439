"""The corpus folder: clips, their list, and the state from which an interrupted cut goes on."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pydantic
from anyascii import anyascii

from graftwork import UserError, atomic, writing
from graftwork_audio.files import entries

log = logging.getLogger("graftwork")

METADATA, LEFT_OUT = "metadata.jsonl", "left_out.jsonl"
_COLUMNS = ("audio", "text", "speaker")
_STATE = ".cut"
_FORMAT = 1


class State(pydantic.BaseModel):
    """What is known of one recording, in `.cut/DIGEST.json`."""

    format: int = _FORMAT
    digest: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    path: str
    heard_with: str = ""
    language: str = ""
    heard: dict[str, tuple[str, float]] = {}
    """Whisper's text and score for each span, which outlast a change of the transcript."""
    cut_with: str = ""
    """What the rest depends on. Empty until all clips are written."""
    clips: list[dict[str, Any]] = []
    left_out: list[dict[str, Any]] = []
    said: list[tuple[int, int]] = []
    """The stretches of its transcript that were found."""


def is_corpus(folder: Path) -> bool:
    return (folder / _STATE).is_dir()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class Corpus:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not is_corpus(folder) and (not folder.is_dir() or entries(folder)):
            raise UserError(
                "it exists, and is no corpus that cut has made. Name a new folder.", place=f"--out {folder}"
            )
        self.folder = folder
        self.states: dict[str, State] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        with writing(self.folder):
            (self.folder / _STATE).mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / _STATE / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError("another cut is writing it. Wait for that one.", place=f"--out {self.folder}") from None
        with lock:
            self.states = {
                state.digest: state for state in map(_load, sorted(self.folder.glob(f"{_STATE}/[!.]*.json")))
            }
            yield

    def state(self, recording: Path) -> State:
        """A recording is known by its content, so it may move. One that has changed replaces what it was."""
        digest, path = digest_of(recording), ascii(str(recording.resolve()))
        for old in [state for state in self.states.values() if state.path == path and state.digest != digest]:
            self.clear(old)
            self._file(self.states.pop(old.digest)).unlink()
        state = self.states.setdefault(digest, State(digest=digest, path=path))
        state.path = path
        return state

    def save(self, state: State) -> None:
        with atomic(self._file(state)) as partial:
            partial.write_text(json.dumps(state.model_dump()), encoding="utf-8")

    def clear(self, state: State) -> None:
        """Before its clips are written anew. The list goes first, or it would give old texts to new clips."""
        state.cut_with, state.clips, state.left_out, state.said = "", [], [], []
        self.save(state)
        if old := list(self.folder.glob(f"wavs/*-{state.digest[:8]}-*.wav")):
            self.write_metadata()
        for file in old:
            file.unlink()

    def write_clip(self, state: State, recording: Path, start: float, sound: bytes) -> str:
        """Its name tells where it is from: the recording, and the start in milliseconds."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", anyascii(recording.stem))[:40]
        name = f"wavs/{stem}-{state.digest[:8]}-{round(1000 * start):08}.wav"
        with atomic(self.folder / name) as partial:
            partial.write_bytes(sound)
        return name

    def rows(self, kind: str) -> list[dict[str, Any]]:
        """The `clips` or the `left_out` of all recordings."""
        return [row for state in sorted(self.states.values(), key=lambda s: s.path) for row in getattr(state, kind)]

    def write_metadata(self) -> None:
        """A list that the user has edited is kept beside the new one."""
        path = self.folder / METADATA
        if path.exists() and not (self.folder / _STATE / f"{digest_of(path)}.written").exists():
            with atomic(copy := path.with_name(f"{METADATA}.edited-{digest_of(path)[:8]}")) as partial:
                shutil.copyfile(path, partial)
            log.warning("%s had been edited, and is written anew. The edited one is now %s.", path, copy.name)
        with atomic(path) as partial:
            _write_rows(partial, ({key: row[key] for key in _COLUMNS} for row in self.rows("clips")))
            (self.folder / _STATE / f"{digest_of(partial)}.written").touch()

    def write_left_out(self, rows: Iterable[dict[str, Any]]) -> None:
        with atomic(self.folder / LEFT_OUT) as partial:
            _write_rows(partial, rows)

    def _file(self, state: State) -> Path:
        return self.folder / _STATE / f"{state.digest}.json"


def _load(file: Path) -> State:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > _FORMAT:
            raise UserError("a newer graftwork-audio wrote it. Update, or name another --out.", place=str(file))
        return State.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError("it is damaged. Delete it, and its recording is cut again.", place=str(file)) from error


def _write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
