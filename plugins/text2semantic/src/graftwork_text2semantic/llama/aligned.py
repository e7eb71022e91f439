"""The aligned layout: each column holds the unit of text that its frame says. B sentences, U units, T frames, D width.

A column has the previous frame's codes, and as its token the number of frames that its unit has lasted. From it the
model predicts the frame's codes, and as the token how many units further the next frame is.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork import Packing, pack, to_device
from graftwork_text2semantic.llama.decoding import Decoder
from graftwork_text2semantic.llama.model import FIRST_CODE, NO_CODE, NO_UNIT, CodebookLlama
from graftwork_text2semantic.pace import Pace
from graftwork_text2semantic.sampling import CodeSampler, SamplingOptions, guided
from graftwork_text2semantic.speaking import Request, Speech

TOKENS = 64
"""Longer durations and steps share the last token."""


def aligned_columns(places: np.ndarray, units: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's unit [T] and codes [T, K] -> inputs and labels, both [T, 1 + K]"""
    lasted = np.arange(len(places)) - np.searchsorted(places, places)
    steps = np.diff(places, append=units)
    earlier = np.concatenate([np.full_like(codes[:1], NO_CODE), codes[:-1] + FIRST_CODE])
    inputs = np.column_stack([lasted.clip(max=TOKENS - 1), earlier])
    labels = np.column_stack([steps.clip(max=TOKENS - 1), codes + FIRST_CODE])
    return inputs, labels


@torch.no_grad()
def generate_aligned(
    model: CodebookLlama, requests: list[Request], paces: Sequence[Pace], options: SamplingOptions, guidance: float
) -> list[Speech]:
    """With `guidance`, each request also runs without its text, and codes move away from what that would give."""
    device, copies = next(model.parameters()).device, 1 if guidance == 1 else 2
    units, unit_packing = pack([pace.said for pace in paces])
    text = model.encode_text(*to_device((units, unit_packing), device))
    first_units = unit_packing.offsets.tolist()
    sampler = CodeSampler([pace.said for pace in paces], options, device)
    decoder = Decoder(model.slow, options.compile)
    none_seen = torch.zeros(len(paces), 0, dtype=torch.long, device=device)  # the pace keeps a sound from being held

    def draw(logits: Tensor, codebook: int) -> Tensor:
        return sampler.draw(guided(logits, guidance), none_seen[: len(logits) // copies]).repeat(copies)

    rows = list(range(len(requests)))
    frames: list[list[list[int]]] = [[] for _ in requests]
    while rows:
        columns = [_next_column(paces[row], frames[row], model.codebooks) for row in rows] * copies
        places = [first_units[row] + paces[row].unit for row in rows] + [NO_UNIT] * (len(rows) * (copies - 1))
        speakers = [requests[row].speaker for row in rows] * copies
        inputs = to_device([torch.tensor(each) for each in (columns, speakers, places)], device)
        states = model(inputs[0], inputs[1], Packing([1] * len(columns), device), decoder, text[inputs[2]])
        chances = model.output(states[: len(rows)]).float().softmax(1)
        codes = model.draw_frame(states, draw)[: len(rows)]

        for row, values in zip(rows, torch.cat([codes, chances], 1).tolist(), strict=True):  # one wait for the device
            frames[row].append([int(code) for code in values[: model.codebooks]])
            paces[row].add_frame()
            paces[row].advance(values[model.codebooks :])
        kept = [n for n, row in enumerate(rows) if not paces[row].has_ended and len(frames[row]) < requests[row].limit]
        if 0 < len(kept) < len(rows):
            both = [copy * len(rows) + place for copy in range(copies) for place in kept]
            decoder.cache.keep(both, to_device(torch.tensor(both), device))
            sampler.keep(kept)
        rows = [rows[place] for place in kept]
    return [Speech(np.array(own), pace.has_ended, pace.fault()) for own, pace in zip(frames, paces, strict=True)]


def _next_column(pace: Pace, frames: list[list[int]], codebooks: int) -> list[int]:
    is_seen = frames and not pace.hides_frame()
    earlier = [code + FIRST_CODE for code in frames[-1]] if is_seen else [NO_CODE] * codebooks
    return [min(pace.lasted, TOKENS - 1), *earlier]
