"""Speaking in the aligned layout, in which units of text and their speech tokens take turns. B rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import graftwork_hf
from graftwork import to_device
from graftwork_text2semantic.pace import Pace
from graftwork_text2semantic.sampling import SamplingOptions
from graftwork_text2semantic.speaking import Request, Speech
from graftwork_text2semantic.speech_lm.vocabulary import Vocabulary


class _Sentence:
    """What has been generated for one sentence, and what the model reads next."""

    def __init__(self, vocabulary: Vocabulary, request: Request, pace: Pace) -> None:
        self.vocabulary, self.limit, self.pace = vocabulary, request.limit, pace
        self.prompt = np.append(request.prompt, self._unit_token())
        self.codes: list[int] = []

    @property
    def codebook(self) -> int:
        return len(self.codes) % len(self.vocabulary.code_ids)

    def next_token(self, code: int, staying: float) -> int:
        """Given the code that was drawn, and the probability of any code against that of `<|next|>`."""
        pace, codebook = self.pace, self.codebook
        if codebook == 0:
            has_moved = not pace.has_ended and pace.advance([staying, 1 - staying])
            if has_moved and not pace.has_ended:
                return self._unit_token()
            if pace.has_ended or len(pace.places) == self.limit:
                return int(self.vocabulary.end)
        self.codes.append(code)
        if self.codebook == 0:
            pace.add_frame()
            if pace.hides_frame():
                return self._unit_token()
        return int(self.vocabulary.code_ids[codebook, code])

    def speech(self) -> Speech:
        codes = np.reshape(self.codes, (-1, len(self.vocabulary.code_ids)))
        return Speech(codes, self.pace.has_ended, self.pace.fault())

    def _unit_token(self) -> int:
        return int(self.vocabulary.unit_ids[self.pace.said[self.pace.unit, 0]])


def generate_interleaved(
    model: Any,
    vocabulary: Vocabulary,
    requests: list[Request],
    paces: Sequence[Pace],
    options: SamplingOptions,
    context: int,
) -> list[Speech]:
    every = [_Sentence(vocabulary, request, pace) for request, pace in zip(requests, paces, strict=True)]
    # A sampler is told its rows by their prompts. Equal ones would give equal speech, so each is generated once.
    sentences = {sentence.prompt.tobytes(): sentence for sentence in every}
    graftwork_hf.generate(
        model,
        [sentence.prompt for sentence in sentences.values()],
        [each.limit * len(vocabulary.code_ids) + len(each.pace.said) for each in sentences.values()],
        options,
        ends=[vocabulary.end],
        context=context,
        sampler=functools.partial(_InterleavingSampler, vocabulary, sentences),
    )
    return [sentences[sentence.prompt.tobytes()].speech() for sentence in every]


class _InterleavingSampler(graftwork_hf.Sampler):
    def __init__(
        self,
        vocabulary: Vocabulary,
        sentences: Mapping[bytes, _Sentence],
        prompts: Sequence[np.ndarray],
        options: SamplingOptions,
        device: torch.device,
    ) -> None:
        super().__init__(prompts, options, device)
        self._sentences = [sentences[prompt.tobytes()] for prompt in prompts]
        self._ended: set[int] = set()
        self.first_token = first = int(min(vocabulary.next, vocabulary.code_ids.min()))
        self._end, self._next = vocabulary.end, vocabulary.next - first
        self._code_ids = to_device(torch.from_numpy(vocabulary.code_ids - first), device)

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        codebooks = to_device(torch.tensor([sentence.codebook for sentence in self._sentences]), self.device)
        own = logits.gather(1, self._code_ids[codebooks])
        drawn = self.draw(own, ids[:, :0])  # no penalty: the pace keeps a sound from being held
        staying = (own.logsumexp(1) - logits[:, self._next]).sigmoid()
        tokens = []
        for row, (code, chance) in enumerate(torch.stack([drawn, staying], 1).tolist()):
            tokens.append(self._end if row in self._ended else self._sentences[row].next_token(int(code), chance))
            if tokens[-1] == self._end:
                self._ended.add(row)
        return to_device(torch.tensor(tokens), self.device)
