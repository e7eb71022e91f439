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
    """The state of a batch that is being generated. `rows` are always indices into that batch."""

    def __init__(self, prompts: Sequence[np.ndarray], options: SamplingOptions) -> None:
        self.options = options
        self._streams = [np.random.default_rng([options.seed, zlib.crc32(prompt.tobytes())]) for prompt in prompts]
        # A low temperature would starve an end that is likely over several frames but the likeliest at none.
        # So the length is drawn by its own distribution function: as it is at temperature 1, its median at 0.
        self._end_below = 0.5 + min(options.temperature, 1) * (self._uniform(range(len(prompts))) - 0.5)
        self._going_on = np.ones(len(prompts))

    def draw(self, rows: Sequence[int], logits: Tensor, earlier: Tensor) -> Tensor:
        """logits [B, C] over valid codes alone, earlier [B, frames] of this codebook -> [B]"""
        chances = probabilities(logits, earlier[:, -PENALTY_WINDOW:], self.options)
        cumulative = chances.cpu().double().cumsum(1)
        points = torch.from_numpy(self._uniform(rows))[:, None] * cumulative[:, -1:]
        codes = torch.searchsorted(cumulative, points, right=True)[:, 0]
        return codes.clamp(max=logits.shape[1] - 1).to(logits.device)

    def ends(self, rows: Sequence[int], end: Tensor, others: Tensor) -> np.ndarray:
        """Whether each row ends here, given the logits of its end token [B] and of all other valid tokens [B, C]."""
        self._going_on[list(rows)] *= (others.float().logsumexp(1) - end.float()).sigmoid().cpu().numpy()
        ended: np.ndarray = (self._going_on < self._end_below)[list(rows)]
        return ended

    def _uniform(self, rows: Sequence[int]) -> np.ndarray:
        return np.array([self._streams[row].random() for row in rows])
