"""Frames from prompts, for a batch at once. B rows still speaking, K codebooks."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from graftwork import Packing, pack
from graftwork_text2semantic.llama.blocks import Cache
from graftwork_text2semantic.llama.columns import Layout
from graftwork_text2semantic.llama.model import FIRST_CODE, CodebookLlama
from graftwork_text2semantic.sampling import PENALTY_WINDOW, Sampler, SamplingOptions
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
    sampler = Sampler(prompts[: len(requests)], options)
    columns, packing = pack([torch.from_numpy(prompt).to(device) for prompt in prompts])
    speakers = torch.tensor([request.speaker for request in requests] * copies, device=device)
    code_ids = None if layout.code_ids is None else torch.from_numpy(layout.code_ids).to(device)
    cache = Cache() if use_cache else None

    rows = list(range(len(requests)))
    frames: list[list[np.ndarray]] = [[] for _ in requests]
    ended = [False] * len(requests)
    recent = torch.zeros(len(rows), 0, max(1, model.codebooks), dtype=torch.long, device=device)

    def draw(logits: Tensor, codebook: int) -> Tensor:
        if copies == 2:
            given, without = logits.float().chunk(2)
            logits = without + guidance * (given - without)
        return sampler.draw(rows, logits, recent[:, :, codebook]).repeat(copies)

    while True:
        states = model(columns, speakers, packing, cache)[packing.offsets[1:] - 1]
        tokens = model.output(states)
        going_on = tokens[:, [layout.frame] if code_ids is None else code_ids]
        # Speech is never empty, so the end is not asked about before the first frame.
        if recent.shape[1]:
            for row in np.array(rows)[sampler.ends(rows, tokens[: len(rows), layout.end], going_on[: len(rows)])]:
                ended[row] = True
        kept = [i for i, row in enumerate(rows) if not ended[row] and len(frames[row]) < requests[row].limit]
        if not kept:
            return [Speech(np.stack(own), stopped) for own, stopped in zip(frames, ended, strict=True)]
        both = [copy * len(rows) + index for copy in range(copies) for index in kept]
        if len(kept) < len(rows):
            rows, recent = [rows[index] for index in kept], recent[kept]
            states, going_on, speakers = states[both], going_on[both], speakers[both]
            if cache:
                cache.keep(both)

        if code_ids is None:
            column = torch.full((len(both), 1), layout.frame, device=device)
            for codebook, head in enumerate(model.codebook_outputs):
                logits = head(model.codebook_states(states, column[:, 1:])[:, -1])[:, FIRST_CODE:]
                column = torch.cat([column, FIRST_CODE + draw(logits, codebook)[:, None]], 1)
            codes = column[: len(rows), 1:] - FIRST_CODE
        else:
            codes = draw(going_on, 0)[:, None]
            column, codes = code_ids[codes], codes[: len(rows)]
        recent = torch.cat([recent, codes[:, None]], 1)[:, -PENALTY_WINDOW:]
        for row, frame in zip(rows, codes.cpu().numpy(), strict=True):
            frames[row].append(frame)

        if cache:
            columns, packing = column, Packing([1] * len(both), device)
        else:
            earlier = packing.split(columns)
            columns, packing = pack([torch.cat([earlier[i], new[None]]) for i, new in zip(both, column, strict=True)])
