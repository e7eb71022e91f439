"""Frames from prompts, for a batch at once. B rows still speaking, K codebooks."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing, pack, to_device
from graftwork_hf import steps_between_reads
from graftwork_text2semantic.llama.columns import Layout
from graftwork_text2semantic.llama.decoding import Decoder
from graftwork_text2semantic.llama.model import FIRST_CODE, CodebookLlama
from graftwork_text2semantic.sampling import PENALTY_WINDOW, CodeSampler, SamplingOptions, guided
from graftwork_text2semantic.speaking import Request, Speech


@torch.no_grad()
def generate(
    model: CodebookLlama,
    layout: Layout,
    requests: list[Request],
    options: SamplingOptions,
    guidance: float = 1.0,
    use_cache: bool = True,
) -> list[Speech]:
    """With `guidance`, each request also runs without its text, and codes move away from what that would give."""
    device, copies = next(model.parameters()).device, 1 if guidance == 1 else 2
    texts = [request.prompt for request in requests] + [layout.without_text] * (len(requests) * (copies - 1))
    prompts = [layout.columns(text, r.reference, ended=False) for text, r in zip(texts, requests * copies, strict=True)]
    sampler = CodeSampler(prompts[: len(requests)], options, device)
    decoder = Decoder(model.slow, options.compile) if use_cache else None
    columns, packing = to_device(pack(prompts), device)
    speakers = to_device(torch.tensor([request.speaker for request in requests] * copies), device)
    code_ids = None if layout.code_ids is None else to_device(torch.from_numpy(layout.code_ids), device)

    rows = list(range(len(requests)))
    frames: list[list[list[int]]] = [[] for _ in requests]
    speeches: dict[int, Speech] = {}
    unread: list[Tensor] = []  # for each frame [B, 1 + K]: whether the row has ended, and its codes
    recent = torch.zeros(len(rows), 0, max(1, model.codebooks), dtype=torch.long, device=device)

    def draw(logits: Tensor, codebook: int) -> Tensor:
        return sampler.draw(guided(logits, guidance), recent[:, :, codebook]).repeat(copies)

    while True:
        states = model(columns, speakers, packing, decoder)
        if len(states) > len(packing):
            states = states[packing.offsets[1:] - 1]
        tokens = model.output(states)
        going_on = tokens[:, layout.frame, None] if code_ids is None else tokens.index_select(1, code_ids)
        ended = torch.zeros(len(rows), dtype=torch.bool, device=device)
        if recent.shape[1]:  # speech is never empty
            ended = sampler.ends(tokens[: len(rows), layout.end], going_on[: len(rows)])

        # A frame is drawn for the rows that have just ended too, so that one read from the device tells both.
        if code_ids is None:
            codes = model.draw_frame(states, draw)
            column = F.pad(codes + FIRST_CODE, (1, 0), value=layout.frame)
        else:
            codes = draw(going_on, 0)[:, None]
            column = code_ids[codes]
        codes = codes[: len(rows)]
        recent = torch.cat([recent, codes[:, None]], 1)[:, -PENALTY_WINDOW:]
        unread.append(torch.cat([ended[:, None], codes], 1))
        if len(unread) == steps_between_reads(device) or all(
            len(frames[row]) + len(unread) > requests[row].limit for row in rows
        ):
            for row, drawn in zip(rows, torch.stack(unread, 1).tolist(), strict=True):  # the only wait for the device
                if speech := _add_frames(frames[row], drawn, requests[row].limit):
                    speeches[row] = speech
            unread.clear()

        kept = [index for index, row in enumerate(rows) if row not in speeches]
        if not kept:
            return [speeches[row] for row in range(len(requests))]
        both = [copy * len(rows) + index for copy in range(copies) for index in kept]
        if len(kept) < len(rows):
            index = to_device(torch.tensor(both), device)
            rows, recent = [rows[place] for place in kept], recent[index[: len(kept)]]
            column, speakers = column[index], speakers[index]
            sampler.keep(kept)
            if decoder:
                decoder.cache.keep(both, index)
        if decoder:
            columns = column
            if packing.lengths != (ones := [1] * len(both)):
                packing = Packing(ones, device)
        else:
            earlier = packing.split(columns)
            columns, packing = pack([torch.cat([earlier[i], new[None]]) for i, new in zip(both, column, strict=True)])


def _add_frames(frames: list[list[int]], drawn: list[list[int]], limit: int) -> Speech | None:
    """Returns the speech if it has ended, or has reached its limit."""
    for has_ended, *frame in drawn:
        if has_ended or len(frames) == limit:
            return Speech(np.array(frames), bool(has_ended))
        frames.append(frame)
    return None
