"""Sampling tokens. Each row has its own random numbers, so its batch does not affect it. B rows, C choices."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork import Settings, setting, to_device


class SamplingOptions(Settings):
    temperature: float = setting(
        0.0, "Higher values give more varied output. At 0, the most likely token is always chosen.", ge=0, le=10
    )
    top_k: int = setting(0, "Sample only from this many of the most likely tokens. 0 turns this off.", ge=0)
    top_p: float = setting(
        1.0, "Sample only from the most likely tokens whose probabilities add up to this value.", gt=0, le=1
    )
    repetition_penalty: float = setting(
        1.0, "Values above 1 make tokens that have already occurred less likely.", ge=0.1, le=10
    )
    seed: int = setting(0, "The same seed and prompt give the same text.", ge=0, lt=2**63)
    compile: bool = setting(False, "On a GPU, run each decoding step as a CUDA graph. The first call is slow.")


def probabilities(logits: Tensor, options: SamplingOptions) -> Tensor:
    """Temperature, top-k, then top-p, as transformers orders them. [B, C] -> [B, C]"""
    if options.temperature < 1e-6:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    weights = (logits / options.temperature).softmax(1)
    if not options.top_k and options.top_p == 1:
        return weights
    # Only the smallest remaining probability is needed, not its index. NumPy sorts values alone ten times as fast.
    if weights.is_cpu:
        descending = torch.from_numpy(np.sort(weights.detach().numpy())).flip(1)
    else:
        descending = weights.sort(1, True).values
    descending = descending[:, : options.top_k or None]
    threshold = descending[:, -1:]
    if options.top_p < 1:
        sums = descending.cumsum(1)
        last = torch.searchsorted(sums, options.top_p * sums[:, -1:])
        threshold = descending.gather(1, last.clamp(max=descending.shape[1] - 1))
    weights = weights * (weights >= threshold)
    return weights / weights.sum(1, keepdim=True)


class Sampler:
    """Chooses the next token for each row of a batch. It works on the device, without synchronising."""

    first_token = 0
    """A sampler that never chooses the tokens before this one is given no logits for them, which saves their work."""

    def __init__(self, prompts: Sequence[np.ndarray], options: SamplingOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self._precise_dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        self._streams = [np.random.default_rng([options.seed, zlib.crc32(prompt.tobytes())]) for prompt in prompts]

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        """What `generate` calls for each token: ids so far [B, T], padded on the left, and logits [B, C] -> [B]"""
        return self.draw(logits, ids)

    def draw(self, logits: Tensor, seen: Tensor) -> Tensor:
        """Sample a column of each row of `logits` [B, C]. The repetition penalty applies to `seen` [B, T]."""
        logits = logits.float()
        if (penalty := self.options.repetition_penalty) != 1:
            seen_logits = logits.gather(1, seen)
            logits = logits.scatter(1, seen, torch.where(seen_logits > 0, seen_logits / penalty, seen_logits * penalty))
        cumulative = probabilities(logits, self.options).to(self._precise_dtype).cumsum(1)
        drawn = torch.searchsorted(cumulative, self.uniform()[:, None] * cumulative[:, -1:], right=True)[:, 0]
        return drawn.clamp(max=logits.shape[1] - 1)

    def uniform(self) -> Tensor:
        """[B]: the next number in [0, 1) of each row's stream."""
        return to_device(
            torch.tensor([stream.random() for stream in self._streams], dtype=self._precise_dtype), self.device
        )

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows, for a loop that drops the rows that have ended."""
        self._streams = [self._streams[row] for row in rows]
