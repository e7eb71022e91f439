"""Batched generation of speech tokens from prompts. B rows, K codebooks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import graftwork_hf
from graftwork import to_device
from graftwork_text2semantic.sampling import CodeSampler, SamplingOptions
from graftwork_text2semantic.speaking import Request, Speech
from graftwork_text2semantic.speech_lm.vocabulary import Vocabulary


def generate(
    model: Any, vocabulary: Vocabulary, requests: list[Request], options: SamplingOptions, context: int
) -> list[Speech]:
    continued = graftwork_hf.generate(
        model,
        [vocabulary.sequence(request.prompt, request.reference, ended=False) for request in requests],
        [request.limit * len(vocabulary.code_ids) + 1 for request in requests],
        options,
        ends=[vocabulary.end],
        context=context,
        sampler=functools.partial(_SpeechSampler, vocabulary),
    )
    # The last token is the end, or else the first of a frame beyond the limit.
    return [Speech(vocabulary.codes(tokens[:-1]), tokens[-1] == vocabulary.end) for tokens in continued]


class _SpeechSampler(CodeSampler):
    """Draws each row's next token among the valid ones: a code of the codebook whose turn it is, or the end."""

    def __init__(
        self, vocabulary: Vocabulary, prompts: Sequence[np.ndarray], options: SamplingOptions, device: torch.device
    ) -> None:
        super().__init__(prompts, options, device)
        self.first_token = first = int(min(vocabulary.end, vocabulary.code_ids.min()))
        self._end = vocabulary.end - first
        self._code_ids = to_device(torch.from_numpy(vocabulary.code_ids - first), device)
        self._codes = self._code_ids.new_zeros(len(prompts), 0)  # [B, steps]; meaningless after a row's end

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        codebooks = len(self._code_ids)
        frame, codebook = divmod(self._codes.shape[1], codebooks)
        valid = self._code_ids[codebook]
        code_logits = logits.index_select(1, valid)
        drawn = self.draw(code_logits, self._codes[:, codebook::codebooks])
        self._codes = torch.cat([self._codes, drawn[:, None]], 1)
        chosen = valid[drawn]
        if frame and codebook == 0:  # speech ends between frames, and is never empty
            chosen = chosen.masked_fill(self.ends(logits[:, self._end], code_logits), self._end)
        return self.first_token + chosen
