"""What Matcha learns from a clip: its mel and, with explicit pitch, its F0 and voicing."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from graftwork import UserError, atomic, track
from graftwork_audio.mels import Mel
from graftwork_audio.pitch import track_pitch
from graftwork_audio.teacher import Teacher
from graftwork_audio.text import FrontEnd
from graftwork_audio.waves import in_parallel, load_audio
from graftwork_matcha.model import TEACHER


def features_of(path: str | Path, mel: Mel, with_pitch: bool) -> dict[str, np.ndarray]:
    samples = load_audio(path, mel.sample_rate)
    features = {"mel": mel.normalise(mel(samples))}
    if with_pitch:
        features["pitch"] = track_pitch(samples, mel)
    return features


def teacher_items(teacher: Teacher, front_end: FrontEnd, mel: Mel, with_pitch: bool) -> list[dict[str, Any]]:
    """The teacher's clips, with the fields of a prepared item that `collate` reads."""
    items = []
    for text, features in zip(teacher.texts, _cached_features(teacher, mel, with_pitch), strict=True):
        tokens = front_end.encode(front_end.spell(text))
        if len(tokens) <= len(features["mel"]):
            items.append({"tokens": np.array(tokens), "speaker": TEACHER, **features})
    if 2 * len(items) < len(teacher.texts):
        raise UserError(
            "task.teacher: most of its sentences have more tokens than frames, and each token needs a frame. "
            "Lower task.mel.hop, or choose a slower voice."
        )
    return items


def _cached_features(teacher: Teacher, mel: Mel, with_pitch: bool) -> Iterator[dict[str, np.ndarray]]:
    """Stored before normalisation, so that corpora with the same kind of mel share them."""
    unnormalised = replace(mel, mean=0.0, std=1.0)
    key = hashlib.sha256(repr([unnormalised, with_pitch]).encode()).hexdigest()[:16]
    path = teacher.folder / f"matcha-{key}.safetensors"
    if not path.is_file():
        clips = teacher.clips()
        computed = in_parallel(lambda clip: features_of(clip, unnormalised, with_pitch), clips)
        arrays: dict[str, np.ndarray] = {}
        for number, features in enumerate(track(computed, "Preparing the teacher's clips", len(clips))):
            arrays |= {f"{name}/{number}": array for name, array in features.items()}
        with atomic(path) as partial:
            safetensors.numpy.save_file(arrays, partial)
    arrays = safetensors.numpy.load_file(path)
    for number in range(len(teacher.texts)):
        features = {"mel": mel.normalise(arrays.pop(f"mel/{number}"))}
        if with_pitch:
            features["pitch"] = arrays[f"pitch/{number}"]
        yield features
