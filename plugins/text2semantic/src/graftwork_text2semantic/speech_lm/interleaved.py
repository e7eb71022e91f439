"""Synthesis in the aligned layout, in which each unit of the text is followed by its speech tokens. B rows."""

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
        self.vocabulary = vocabulary
        self.limit = request.limit
        self.pace = pace
        self.is_finished = False
        self.prompt = np.append(request.prompt, self._unit_token())
        self.codes: list[int] = []

    @property
    def codebook(self) -> int:
        return len(self.codes) % len(self.vocabulary.code_ids)

    def next_token(self, code: int, stay_probability: float) -> int:
        """The token to feed next, given the sampled code, and the probability of any code as against `<|next|>`."""
        pace, codebook = self.pace, self.codebook
        if codebook == 0 and not self.is_finished:
            if pace.advance([stay_probability, 1 - stay_probability]) and not pace.has_ended:
                return self._unit_token()
            self.is_finished = pace.has_ended or len(pace.places) == self.limit
        if self.is_finished:
            return self.vocabulary.end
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
        return int(self.vocabulary.unit_ids[self.pace.text[self.pace.unit, 0]])


def generate_interleaved(
    model: Any,
    vocabulary: Vocabulary,
    requests: list[Request],
    paces: Sequence[Pace],
    options: SamplingOptions,
    context: int,
) -> list[Speech]:
    by_request = [_Sentence(vocabulary, request, pace) for request, pace in zip(requests, paces, strict=True)]
    # A sampler identifies its rows by their prompts. Equal prompts give equal speech, so each is generated once.
    sentences = {sentence.prompt.tobytes(): sentence for sentence in by_request}
    graftwork_hf.generate(
        model,
        [sentence.prompt for sentence in sentences.values()],
        [each.limit * len(vocabulary.code_ids) + len(each.pace.text) for each in sentences.values()],
        options,
        ends=[vocabulary.end],
        context=context,
        sampler=functools.partial(_InterleavingSampler, vocabulary, sentences),
    )
    return [sentences[sentence.prompt.tobytes()].speech() for sentence in by_request]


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
        self.first_token = first = int(min(vocabulary.next, vocabulary.code_ids.min()))
        self._next = vocabulary.next - first
        self._code_ids = to_device(torch.from_numpy(vocabulary.code_ids - first), device)

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        codebooks = to_device(torch.tensor([sentence.codebook for sentence in self._sentences]), self.device)
        code_logits = logits.gather(1, self._code_ids[codebooks])
        # There is no repetition penalty, because `Pace` keeps a sound from being held.
        drawn = self.draw(code_logits, ids[:, :0])
        stay_probability = (code_logits.logsumexp(1) - logits[:, self._next]).sigmoid()
        results = zip(self._sentences, torch.stack([drawn, stay_probability], 1).tolist(), strict=True)
        tokens = [sentence.next_token(int(code), probability) for sentence, (code, probability) in results]
        return to_device(torch.tensor(tokens), self.device)
