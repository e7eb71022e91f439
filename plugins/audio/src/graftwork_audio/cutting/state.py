"""The saved progress for one recording, from which an interrupted or repeated cut resumes."""

from __future__ import annotations

import ast
import json
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from graftwork import UserError, hash_path
from graftwork_audio.cutting.recording import Span

_FORMAT = 1


class CutWith(NamedTuple):
    """Everything besides the recording that its clips depend on."""

    text_digest: str | None
    speaker: str
    transcriber: str | None
    language: str | None
    max_seconds: float

    def __str__(self) -> str:
        return repr(tuple(self))

    @classmethod
    def parse(cls, stored: str) -> CutWith:
        return cls(*ast.literal_eval(stored))


class State(pydantic.BaseModel):
    """The content of `.cut/DIGEST.json`."""

    format: int = _FORMAT
    digest: str = pydantic.Field(pattern="^[0-9a-f]{16}$")
    path: str
    heard_with: str = ""
    language: str = ""
    heard: dict[str, tuple[str, float]] = {}
    """Whisper's text and score for each span, which are kept if the transcript changes."""
    cut_with: str = ""
    """A `CutWith`. Empty until all clips are written."""
    clips: list[dict[str, Any]] = []
    """The audio, text, speaker and seconds of each, in order of time and without the user's edits."""
    left_out: list[dict[str, Any]] = []
    said: list[tuple[int, int]] = []
    """The stretches of its transcript that were found."""

    @classmethod
    def load(cls, file: Path) -> State:
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > _FORMAT:
                raise UserError("a newer graftwork-audio wrote it. Update, or name another --out.", place=str(file))
            state = cls.model_validate(stored)
            if state.cut_with:
                CutWith.parse(state.cut_with)
            return state
        except (ValueError, KeyError, TypeError, SyntaxError) as error:
            raise UserError("it is damaged. Delete it, and its recording is cut again.", place=str(file)) from error


def span_of(clip: dict[str, Any]) -> Span:
    """Where one of `State.clips` lies in its recording. Its file's name ends with the start in milliseconds."""
    start = int(Path(clip["audio"]).stem.rpartition("-")[2]) / 1000
    return Span(start, round(start + clip["seconds"], 3))


def digest_of(path: Path) -> str:
    return hash_path(path)[:16]
