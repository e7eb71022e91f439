"""Frames from prompts, for a batch at once. B rows still speaking, K codebooks."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing, pack, to_device
from graftwork_hf import Cache
from graftwork_text2semantic.llama.columns import Layout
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
    sampler, cache = CodeSampler(prompts[: len(requests)], options, device), Cache() if use_cache else None
    columns, packing = to_device(pack(prompts), device)
    speakers = to_device(torch.tensor([request.speaker for request in requests] * copies), device)
    code_ids = None if layout.code_ids is None else to_device(torch.from_numpy(layout.code_ids), device)

    rows = list(range(len(requests)))
    frames: list[list[list[int]]] = [[] for _ in requests]
    speeches: dict[int, Speech] = {}
    recent = torch.zeros(len(rows), 0, max(1, model.codebooks), dtype=torch.long, device=device)

    def draw(logits: Tensor, codebook: int) -> Tensor:
        return sampler.draw(guided(logits, guidance), recent[:, :, codebook]).repeat(copies)

    while True:
        states = model(columns, speakers, packing, cache)[packing.offsets[1:] - 1]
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
        for row, (has_ended, *frame) in zip(rows, torch.cat([ended[:, None], codes], 1).tolist(), strict=True):
            if has_ended or len(frames[row]) == requests[row].limit:
                speeches[row] = Speech(np.array(frames[row]), bool(has_ended))
            frames[row].append(frame)

        kept = [index for index, row in enumerate(rows) if row not in speeches]
        if not kept:
            return [speeches[row] for row in range(len(requests))]
        both = [copy * len(rows) + index for copy in range(copies) for index in kept]
        if len(kept) < len(rows):
            index = to_device(torch.tensor(both), device)
            rows, recent = [rows[place] for place in kept], recent[index[: len(kept)]]
            column, speakers = column[index], speakers[index]
            sampler.keep(kept)
            if cache:
                cache.keep(both, index)
        if cache:
            columns = column
            if packing.lengths != (ones := [1] * len(both)):
                packing = Packing(ones, device)
        else:
            earlier = packing.split(columns)
            columns, packing = pack([torch.cat([earlier[i], new[None]]) for i, new in zip(both, column, strict=True)])
