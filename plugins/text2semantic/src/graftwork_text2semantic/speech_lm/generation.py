"""Speech tokens from prompts. transformers' own loop runs the model, since only it knows every kind of cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from graftwork import to_device
from graftwork_text2semantic.sampling import Sampler, SamplingOptions
from graftwork_text2semantic.speaking import Request, Speech
from graftwork_text2semantic.speech_lm.vocabulary import Vocabulary


@torch.no_grad()
def generate(
    model: Any,
    vocabulary: Vocabulary,
    requests: list[Request],
    options: SamplingOptions,
    context: int,
    use_cache: bool = True,
) -> list[Speech]:
    from transformers import GenerationConfig, LogitsProcessorList

    prompts = [vocabulary.sequence(request.prompt, request.reference, ended=False) for request in requests]
    limits, codebooks = [request.limit for request in requests], len(vocabulary.code_ids)
    speeches: dict[int, Speech] = {}
    for group in _groups([len(prompt) for prompt in prompts], [limit * codebooks for limit in limits], context):
        own = to_device([torch.from_numpy(prompts[row]) for row in group], model.device)
        sampler = Sampler([prompts[row] for row in group], options, model.device)
        chooser = _Chooser(vocabulary, sampler, [limits[row] for row in group], model.device)
        config = GenerationConfig(
            max_new_tokens=max(limits[row] for row in group) * codebooks + 1,
            eos_token_id=vocabulary.end,
            pad_token_id=vocabulary.end,
            use_cache=use_cache,
        )
        with parametrize.cached():  # the old and the new rows are joined once, not for each token
            model.generate(
                input_ids=pad_sequence(own, True, vocabulary.start, "left"),
                attention_mask=pad_sequence([torch.ones_like(ids) for ids in own], True, 0, "left"),
                generation_config=config,
                synced_gpus=False,  # one process speaks, with gathered weights; the others would never answer
                logits_processor=LogitsProcessorList([chooser]),
            )
        speeches.update(zip(group, chooser.speeches(), strict=True))
    return [speeches[row] for row in range(len(requests))]


def _groups(prompts: list[int], budgets: list[int], context: int) -> Iterator[list[int]]:
    """Rows that can run together. One that has ended is still fed until all have, and must not leave the context."""
    waiting = sorted(range(len(prompts)), key=lambda row: -budgets[row])
    while waiting:
        group = [row for row in waiting if row == waiting[0] or prompts[row] + budgets[waiting[0]] < context]
        waiting = [row for row in waiting if row not in group]
        yield group


class _Chooser:
    """Draws each row's next token among the valid ones, and leaves transformers no other to take.

    All its state is on the device, so the only wait in a step is transformers' own, to see whether all have ended.
    """

    def __init__(self, vocabulary: Vocabulary, sampler: Sampler, limits: list[int], device: torch.device) -> None:
        self.sampler, self.end = sampler, vocabulary.end
        self.code_ids, self.limits = to_device((torch.from_numpy(vocabulary.code_ids), torch.tensor(limits)), device)
        self.codes = self.limits.new_zeros(len(limits), 0)  # [B, steps]; behind a row's end they mean nothing
        self.frames = torch.zeros_like(self.limits)
        self.speaking = torch.ones_like(self.limits, dtype=torch.bool)
        self.ended = torch.zeros_like(self.speaking)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        codebooks = len(self.code_ids)
        frame, codebook = divmod(self.codes.shape[1], codebooks)
        ids = self.code_ids[codebook]
        if codebook == 0:
            if frame:  # speech ends between frames, and is never empty
                self.ended |= self.speaking & self.sampler.ends(scores[:, self.end], scores[:, ids])
                self.speaking &= ~self.ended & (frame < self.limits)
            self.frames += self.speaking
        drawn = self.sampler.draw(scores[:, ids], self.codes[:, codebook::codebooks])
        self.codes = torch.cat([self.codes, drawn[:, None]], 1)
        chosen = ids[drawn].masked_fill(~self.speaking, self.end)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def speeches(self) -> Iterator[Speech]:
        codebooks = len(self.code_ids)
        for frames, ended, *codes in torch.cat([self.frames[:, None], self.ended[:, None], self.codes], 1).tolist():
            yield Speech(np.array(codes[: frames * codebooks]).reshape(-1, codebooks), bool(ended))
