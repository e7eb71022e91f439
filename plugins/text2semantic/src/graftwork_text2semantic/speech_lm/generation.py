"""Speech tokens from prompts. transformers' own loop runs the model, since only it knows every kind of cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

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
        own = [torch.from_numpy(prompts[row]).to(model.device) for row in group]
        chooser = _Chooser(vocabulary, Sampler([prompts[row] for row in group], options), [limits[r] for r in group])
        config = GenerationConfig(
            max_new_tokens=max(chooser.limits) * codebooks + 1,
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
        for row, codes, ended in zip(group, chooser.codes, chooser.ended, strict=True):
            speeches[row] = Speech(np.array(codes).reshape(-1, codebooks), ended)
    return [speeches[row] for row in range(len(requests))]


def _groups(prompts: list[int], budgets: list[int], context: int) -> Iterator[list[int]]:
    """Rows that can run together. One that has ended is still fed until all have, and must not leave the context."""
    waiting = sorted(range(len(prompts)), key=lambda row: -budgets[row])
    while waiting:
        group = [row for row in waiting if row == waiting[0] or prompts[row] + budgets[waiting[0]] < context]
        waiting = [row for row in waiting if row not in group]
        yield group


class _Chooser:
    """Draws each row's next token among the valid ones, and leaves transformers no other to take."""

    def __init__(self, vocabulary: Vocabulary, sampler: Sampler, limits: list[int]) -> None:
        self.sampler, self.limits, self.end = sampler, limits, vocabulary.end
        self.code_ids = torch.from_numpy(vocabulary.code_ids)
        self.codes: list[list[int]] = [[] for _ in limits]
        self.ended = [False] * len(limits)
        self._rows, self._step = list(range(len(limits))), 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        codebooks, rows = len(self.code_ids), self._rows
        frame, codebook = divmod(self._step, codebooks)
        ids = self.code_ids[codebook].to(scores.device)
        if frame and not codebook:  # speech ends between frames, and is never empty
            for row in np.array(rows)[self.sampler.ends(rows, scores[rows, self.end], scores[rows][:, ids])]:
                self.ended[row] = True
            rows = self._rows = [row for row in rows if not self.ended[row] and frame < self.limits[row]]
        chosen = ids.new_full((len(scores),), self.end)
        if rows:
            earlier = ids.new_tensor([self.codes[row][codebook::codebooks] for row in rows])
            drawn = self.sampler.draw(rows, scores[rows][:, ids], earlier)
            chosen[rows] = ids[drawn]
            for row, code in zip(rows, drawn.tolist(), strict=True):
                self.codes[row].append(code)
        self._step += 1
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)
