"""Choosing codes, and when to stop. Each row has its own random stream, so its batch does not matter."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import graftwork
from graftwork import setting

PENALTY_WINDOW = 16
"""The repetition penalty looks at so many of a codebook's latest codes."""


class SamplingOptions(graftwork.Settings):
    temperature: float = setting(0.7, "Lower is clearer and less varied; 0 takes the likeliest code.", ge=0, le=10)
    top_k: int = setting(0, "Draw among so many of the likeliest codes; 0: among all.", ge=0)
    top_p: float = setting(0.9, "Draw among the fewest codes that hold this much probability.", gt=0, le=1)
    repetition_penalty: float = setting(1.2, "Above 1, a codebook's last 16 codes become less likely.", ge=0.1, le=10)
    seed: int = setting(0, "The same seed and row give the same speech.", ge=0, lt=2**63)


def probabilities(logits: Tensor, recent: Tensor, options: SamplingOptions) -> Tensor:
    """Penalty, temperature, top-k, then top-p, as transformers orders them. logits [B, C], recent [B, R] -> [B, C]"""
    logits = logits.float()
    if (penalty := options.repetition_penalty) != 1:
        # It scales logits, whose level is arbitrary, and far from zero in pretrained models.
        logits = logits - logits.where(logits.isfinite(), torch.nan).nanmean(1, keepdim=True)
        seen = logits.gather(1, recent)
        logits = logits.scatter(1, recent, torch.where(seen > 0, seen / penalty, seen * penalty))
    if options.temperature < 1e-6:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    count = min(options.top_k or logits.shape[1], logits.shape[1])
    best, codes = logits.topk(count)
    kept = (best / options.temperature).softmax(1)
    if options.top_p < 1:
        kept = kept.masked_fill(kept.cumsum(1) - kept >= options.top_p, 0)
    return torch.zeros_like(logits).scatter_(1, codes, kept / kept.sum(1, keepdim=True))


class Sampler:
    """Chooses for the B rows of a batch, on the logits' device and without waiting for it."""

    def __init__(self, prompts: Sequence[np.ndarray], options: SamplingOptions, device: torch.device) -> None:
        self.options, self._device = options, device
        self._exact = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        self._streams = [np.random.default_rng([options.seed, zlib.crc32(prompt.tobytes())]) for prompt in prompts]
        # A low temperature would starve an end that is likely over several frames but the likeliest at none.
        # So the length is drawn by its own distribution function: as it is at temperature 1, its median at 0.
        self._end_below = 0.5 + min(options.temperature, 1) * (self._uniform() - 0.5)
        self._going_on = torch.ones_like(self._end_below)

    def draw(self, logits: Tensor, earlier: Tensor) -> Tensor:
        """logits [B, C] over valid codes alone, earlier [B, frames] of this codebook -> [B]"""
        cumulative = probabilities(logits, earlier[:, -PENALTY_WINDOW:], self.options).to(self._exact).cumsum(1)
        codes = torch.searchsorted(cumulative, self._uniform()[:, None] * cumulative[:, -1:], right=True)[:, 0]
        return codes.clamp(max=logits.shape[1] - 1)

    def ends(self, end: Tensor, others: Tensor) -> Tensor:
        """Whether each row has ended, given the logits of its end token [B] and of all other valid tokens [B, C]."""
        self._going_on *= (others.float().logsumexp(1) - end.float()).sigmoid()
        return self._going_on < self._end_below

    def keep(self, rows: list[int]) -> None:
        index = graftwork.to_device(torch.tensor(rows), self._device)
        self._streams = [self._streams[row] for row in rows]
        self._end_below, self._going_on = self._end_below[index], self._going_on[index]

    def _uniform(self) -> Tensor:
        draws = torch.tensor([stream.random() for stream in self._streams], dtype=self._exact)
        return graftwork.to_device(draws, self._device)
