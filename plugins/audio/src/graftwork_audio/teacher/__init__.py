"""A teacher: a Piper voice whose synthetic speech teaches pronunciation to a model that has few recordings."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from graftwork import Example, Item, Settings, Source, UserError, atomic, cache_root, hash_path, setting, track
from graftwork_audio.languages import ENGLISH, name_of, primary
from graftwork_audio.layouts.settings import AbsolutePath
from graftwork_audio.prompts import split_sentences
from graftwork_audio.spoken import spoken_form
from graftwork_audio.teacher.piper import PiperVoice
from graftwork_audio.teacher.sentences import english_sentences
from graftwork_audio.waves import wav_bytes

__all__ = ["Teacher", "TeacherSettings", "or_teacher", "warn_of_little_speech"]

log = logging.getLogger("graftwork")

ENOUGH_MINUTES = 20
"""With less speech than this, a new model does not learn to say sentences that it has not heard."""
_MIN_SENTENCES, _MAX_SENTENCES = 10, 20_000
_LONGEST_SENTENCE = 200
_PEAK = 0.7


class TeacherSettings(Settings):
    """A base class for the settings of a task that can learn from a teacher."""

    teacher: str | None = setting(
        None, "A Piper voice that teaches pronunciation to a small corpus: a name such as en_US-john-medium, or a file."
    )
    teacher_text: AbsolutePath | None = setting(
        None, "A text file for the teacher to read. By default, 1,000 English sentences."
    )
    teacher_share: float = setting(0.6, "The share of training examples that come from the teacher.", gt=0, lt=1)

    @pydantic.field_validator("teacher")
    @classmethod
    def _absolute_file(cls, name: str | None) -> str | None:
        """A run may be resumed from another working directory."""
        return str(Path(name).expanduser().absolute()) if name and name.lower().endswith(".onnx") else name


class Teacher:
    """A Piper voice and its text, which the constructor checks. `language` is the corpus's."""

    def __init__(self, settings: TeacherSettings, language: str | None) -> None:
        assert settings.teacher
        self._name, self._language = settings.teacher, language or ENGLISH
        if settings.teacher_text:
            self.texts = _read_sentences(settings.teacher_text, self._language)
        elif primary(self._language) == "en":
            self.texts = english_sentences()
        else:
            raise UserError(
                f"the built-in sentences are only in English, and the corpus is in {name_of(self._language)}. "
                "Give a text file of about 1,000 varied sentences: task.teacher_text=FILE.",
                place="task.teacher",
            )
        self._voice = PiperVoice(settings.teacher)
        if primary(self._voice.language) != primary(self._language):
            raise UserError(
                f"this voice speaks {name_of(self._voice.language)}, and the corpus is in {name_of(self._language)}. "
                "Choose a voice of the corpus's language, or correct task.language.",
                place=f"task.teacher={self._name}",
            )

    def describe(self) -> str:
        """For `Task.describe`."""
        return (
            f"Teacher: {self._name}, with {len(self.texts):,} sentences. "
            f"Its licence may apply to your voice too. It is stated in {self._voice.licence}"
        )

    @functools.cached_property
    def folder(self) -> Path:
        """The teacher's folder in the cache. A task may keep what it computes from the clips here too."""
        key = json.dumps([hash_path(self._voice.path), self._voice.config, self._language, self.texts])
        return cache_root() / "teachers" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def clips(self) -> list[Path]:
        """A WAV file for each of `texts`. Those that are not cached yet are synthesised."""
        paths = [self.folder / f"{number}.wav" for number in range(len(self.texts))]
        missing = {path: text for path, text in zip(paths, self.texts, strict=True) if not path.is_file()}
        if not missing:
            return paths
        spoken = self._voice.speak(spoken_form(text, self._language, numbers=False) for text in missing.values())
        for path, samples in zip(missing, track(spoken, "Synthesising the teacher's clips", len(missing)), strict=True):
            levelled = samples * _PEAK / np.abs(samples).max(initial=1e-6)
            with atomic(path) as partial:
                partial.write_bytes(wav_bytes(levelled, self._voice.rate))
        return paths


def or_teacher(item: Item, clips: Sequence[Mapping[str, Any]], settings: TeacherSettings) -> Mapping[str, Any]:
    """For `Task.collate`. In training, a share of the examples are replaced by one of the teacher's `clips`."""
    if not (clips and item.step):
        return item
    generator = np.random.default_rng(item.generator().initial_seed())
    if generator.random() >= settings.teacher_share:
        return item
    return clips[int(generator.integers(len(clips)))]


def warn_of_little_speech(examples: Iterable[Example]) -> None:
    """For `Task.fit` of a model that has neither a base model nor a teacher."""
    minutes = sum(example.values.get("seconds", 0) for example in examples) / 60
    if minutes < ENOUGH_MINUTES:
        log.warning(
            "The corpus has %.1f minutes of speech. With less than about %d, the voice learns only the words that it "
            "has heard. To say any text, add a teacher, such as task.teacher=en_US-john-medium, or use a --base.",
            minutes,
            ENOUGH_MINUTES,
        )


def _read_sentences(path: Path, language: str) -> list[str]:
    text = Source(path).text()
    sentences = list(dict.fromkeys(split_sentences(text, _LONGEST_SENTENCE, language)))
    if not _MIN_SENTENCES <= len(sentences) <= _MAX_SENTENCES:
        raise UserError(
            f"it has {len(sentences):,} different sentences. "
            f"Give {_MIN_SENTENCES} to {_MAX_SENTENCES:,}, each with its full stop; about 1,000 is a good number.",
            place=f"task.teacher_text={path}",
        )
    return sentences
