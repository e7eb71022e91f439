"""The teacher's clips as a run keeps them: as codes, so that resuming needs neither the teacher nor its cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import soundfile
import torch

from graftwork import Assets, Example, pack
from graftwork_audio.teacher import Teacher

TEACHER = -2
"""In place of a speaker's row."""
_ASSET = "teacher"


def teacher_examples(teacher: Teacher, rate: int) -> list[Example]:
    """They claim the corpus's sample `rate`, so that the teacher does not decide the codec's."""
    return [
        Example({"text": text, "audio": str(path), "seconds": soundfile.info(path).duration, "rate": rate})
        for text, path in zip(teacher.texts, teacher.clips(), strict=True)
    ]


def store_taught(assets: Assets, items: Sequence[Mapping[str, Any]]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name in (name for name, value in items[0].items() if isinstance(value, np.ndarray)):
        rows, packing = pack([item[name].astype(np.int32) for item in items])
        tensors |= {name: rows, f"{name}/lengths": torch.tensor(packing.lengths)}
    assets.save_tensors(_ASSET, tensors)


def load_taught(assets: Assets) -> list[dict[str, Any]]:
    tensors = assets.load_tensors(_ASSET)
    names = [name for name in tensors if "/" not in name]
    columns = [tensors[name].long().split(tensors[f"{name}/lengths"].tolist()) for name in names]
    return [
        {"speaker": TEACHER, **{name: rows.numpy() for name, rows in zip(names, clip, strict=True)}}
        for clip in zip(*columns, strict=True)
    ]


def has_had_teacher(assets: Assets) -> bool:
    """Also true of a run whose base model had one."""
    return _ASSET in assets
