"""Stores the teacher's clips in the run as codes, so that resuming needs neither the teacher nor its cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import soundfile
import torch

from graftwork import Assets, Example, pack
from graftwork_audio.teacher import Teacher

TEACHER = -2
"""The speaker index of the teacher's clips."""
_ASSET = "teacher"


def teacher_examples(teacher: Teacher, rate: int) -> list[Example]:
    """They are labelled with the corpus's sample `rate`, so that the teacher does not affect the codec's."""
    return [
        Example({"text": text, "audio": str(path), "seconds": soundfile.info(path).duration, "rate": rate})
        for text, path in zip(teacher.texts, teacher.clips(), strict=True)
    ]


def store_teacher_items(assets: Assets, items: Sequence[Mapping[str, Any]]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, value in items[0].items():
        if isinstance(value, np.ndarray):
            tensors[name], packing = pack([item[name].astype(np.int32) for item in items])
            tensors[f"{name}/lengths"] = torch.tensor(packing.lengths)
    assets.save_tensors(_ASSET, tensors)


def load_teacher_items(assets: Assets) -> list[dict[str, Any]]:
    tensors = assets.load_tensors(_ASSET)
    items: list[dict[str, Any]] = [{"speaker": TEACHER} for _ in tensors["codes/lengths"]]
    for name, rows in tensors.items():
        if "/" not in name:
            for item, values in zip(items, rows.long().split(tensors[f"{name}/lengths"].tolist()), strict=True):
                item[name] = values.numpy()
    return items


def has_had_teacher(assets: Assets) -> bool:
    """Also true of a run whose base model had one."""
    return _ASSET in assets
