"""Batched synthesis from prompts. B rows that are still speaking, K codebooks."""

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
from graftwork_text2semantic.sampling import PENALTY_WINDOW, CodeSampler, SamplingOptions
from graftwork_text2semantic.speaking import Request, Speech


class ActiveRows:
    """The state of the requests that have not ended yet.

    With classifier-free guidance, the model runs each row twice: first all of them with their text, then without it.
    `seeds` has an array for each request, from which its random numbers are derived.
    """

    def __init__(
        self,
        model: CodebookLlama,
        requests: list[Request],
        seeds: list[np.ndarray],
        options: SamplingOptions,
        guidance: float,
    ) -> None:
        self._guidance = guidance
        self.copies = 1 if guidance == 1 else 2
        self.device = device = next(model.parameters()).device
        self.rows = list(range(len(requests)))
        """The index of each row's request."""
        self.sampler = CodeSampler(seeds, options, device)
        self.decoder = Decoder(model.slow, options.compile)
        self.speakers = to_device(torch.tensor([request.speaker for request in requests] * self.copies), device)
        self.recent = self.speakers.new_zeros(len(requests), 0, max(1, model.codebooks))
        """[B, frames, K]: the codes that the repetition penalty applies to."""

    def draw(self, logits: Tensor, codebook: int) -> Tensor:
        """Sample one code for each row, and repeat it for the row's copy. [copies × B, codes] -> [copies × B]"""
        if self.copies == 2:
            with_text, without_text = logits.float().chunk(2)
            logits = without_text + self._guidance * (with_text - without_text)
        return self.sampler.draw(logits, self.recent[:, :, codebook]).repeat(self.copies)

    def keep(self, kept: list[int]) -> Tensor:
        """Keep only these of the current rows. Returns their indices in the model's batch, which includes copies."""
        with_copies = [copy * len(self.rows) + row for copy in range(self.copies) for row in kept]
        index = to_device(torch.tensor(with_copies), self.device)
        self.rows = [self.rows[row] for row in kept]
        self.speakers = self.speakers[index]
        self.recent = self.recent[index[: len(kept)]]
        self.sampler.keep(kept)
        self.decoder.cache.keep(with_copies, index)
        return index


@torch.no_grad()
def generate(
    model: CodebookLlama, layout: Layout, requests: list[Request], options: SamplingOptions, guidance: float
) -> list[Speech]:
    prompts = [layout.columns(request.prompt, request.reference, ended=False) for request in requests]
    active = ActiveRows(model, requests, prompts, options, guidance)
    device = active.device
    if active.copies == 2:
        prompts += [layout.columns(layout.without_text, request.reference, ended=False) for request in requests]
    code_ids = None if layout.code_ids is None else to_device(torch.from_numpy(layout.code_ids), device)
    columns, packing = to_device(pack(prompts), device)
    states = model(columns, active.speakers, packing, active.decoder)[packing.offsets[1:] - 1]
    packing = Packing([1] * len(states), device)

    frames: list[list[list[int]]] = [[] for _ in requests]
    speeches: dict[int, Speech] = {}
    unread: list[Tensor] = []  # for each frame [B, 1 + K]: whether the row has ended, and its codes
    while True:
        rows, count = active.rows, len(active.rows)
        logits = model.output(states)
        speech_logits = logits[:, layout.frame, None] if code_ids is None else logits.index_select(1, code_ids)
        ended = torch.zeros(count, dtype=torch.bool, device=device)
        if active.recent.shape[1]:  # speech is never empty
            ended = active.sampler.ends(logits[:count, layout.end], speech_logits[:count])

        # Rows that have just ended get a frame too, so that the ends and the codes can be read from the device at once.
        if code_ids is None:
            codes = model.draw_frame(states, active.draw)
            columns = F.pad(codes + FIRST_CODE, (1, 0), value=layout.frame)
        else:
            codes = active.draw(speech_logits, 0)[:, None]
            columns = code_ids[codes]
        active.recent = torch.cat([active.recent, codes[:count, None]], 1)[:, -PENALTY_WINDOW:]
        unread.append(torch.cat([ended[:, None], codes[:count]], 1))

        are_at_limit = all(len(frames[row]) + len(unread) > requests[row].limit for row in rows)
        if are_at_limit or len(unread) == steps_between_reads(device):
            for row, drawn in zip(rows, torch.stack(unread, 1).tolist(), strict=True):  # the only wait for the device
                for has_ended, *frame in drawn:
                    if has_ended or len(frames[row]) == requests[row].limit:
                        speeches[row] = Speech(np.array(frames[row]), bool(has_ended))
                        break
                    frames[row].append(frame)
            unread.clear()
            kept = [index for index, row in enumerate(rows) if row not in speeches]
            if not kept:
                return [speeches[row] for row in range(len(requests))]
            if len(kept) < count:
                columns = columns[active.keep(kept)]
                packing = Packing([1] * len(columns), device)
        states = model(columns, active.speakers, packing, active.decoder)
