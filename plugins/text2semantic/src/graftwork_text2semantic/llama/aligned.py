"""The aligned layout, in which the model is told which unit (sound or pause) of the text each frame belongs to.

Each column holds the previous frame's codes. Its token is the number of frames that the current unit has lasted.
The model predicts the frame's codes, and as the token, by how many units the next frame advances. T frames.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from graftwork import Packing, pack, to_device
from graftwork_text2semantic.llama.generation import ActiveRows
from graftwork_text2semantic.llama.model import FIRST_CODE, NO_CODE, NO_UNIT, CodebookLlama
from graftwork_text2semantic.pace import Pace
from graftwork_text2semantic.sampling import SamplingOptions
from graftwork_text2semantic.speaking import Request, Speech

TOKENS = 64
"""Longer durations and steps share the last token."""


def aligned_columns(places: np.ndarray, units: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's unit [T] and codes [T, K] -> inputs and labels, both [T, 1 + K]"""
    durations = np.arange(len(places)) - np.searchsorted(places, places)
    steps = np.diff(places, append=units)
    earlier = np.concatenate([np.full_like(codes[:1], NO_CODE), codes[:-1] + FIRST_CODE])
    inputs = np.column_stack([durations.clip(max=TOKENS - 1), earlier])
    labels = np.column_stack([steps.clip(max=TOKENS - 1), codes + FIRST_CODE])
    return inputs, labels


@torch.no_grad()
def generate_aligned(
    model: CodebookLlama, requests: list[Request], paces: Sequence[Pace], options: SamplingOptions, guidance: float
) -> list[Speech]:
    texts = [pace.text for pace in paces]
    # `active.recent` stays empty. No repetition penalty is needed, because `Pace` keeps a sound from being held.
    active = ActiveRows(model, requests, texts, options, guidance)
    units, unit_packing = pack(texts)
    text = model.encode_text(*to_device((units, unit_packing), active.device))
    first_units = unit_packing.offsets.tolist()
    frames: list[list[list[int]]] = [[] for _ in requests]
    while True:
        rows, count = active.rows, len(active.rows)
        columns = [_next_column(paces[row], frames[row], model.codebooks) for row in rows] * active.copies
        places = [first_units[row] + paces[row].unit for row in rows] + [NO_UNIT] * (len(columns) - count)
        inputs, text_rows = to_device((torch.tensor(columns), torch.tensor(places)), active.device)
        states = model(
            inputs, active.speakers, Packing([1] * len(columns), active.device), active.decoder, text[text_rows]
        )
        probabilities = model.output(states[:count]).float().softmax(1)
        codes = model.draw_frame(states, active.draw)[:count]

        kept = []
        for index, values in enumerate(torch.cat([codes, probabilities], 1).tolist()):  # one wait for the device
            row = rows[index]
            frames[row].append([int(code) for code in values[: model.codebooks]])
            paces[row].add_frame()
            paces[row].advance(values[model.codebooks :])
            if not paces[row].has_ended and len(frames[row]) < requests[row].limit:
                kept.append(index)
        if not kept:
            break
        if len(kept) < count:
            active.keep(kept)
    return [Speech(np.array(own), pace.has_ended, pace.fault()) for own, pace in zip(frames, paces, strict=True)]


def _next_column(pace: Pace, frames: list[list[int]], codebooks: int) -> list[int]:
    is_seen = frames and not pace.hides_frame()
    earlier = [code + FIRST_CODE for code in frames[-1]] if is_seen else [NO_CODE] * codebooks
    return [min(pace.duration, TOKENS - 1), *earlier]
