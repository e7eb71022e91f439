"""Choosing codes, and when to stop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import graftwork_hf
from graftwork import setting, to_device

PENALTY_WINDOW = 16
"""The repetition penalty looks at this many of a codebook's latest codes."""


class SamplingOptions(graftwork_hf.SamplingOptions):
    temperature: float = setting(0.7, "Lower is clearer and less varied; 0 takes the likeliest code.", ge=0, le=10)
    top_k: int = setting(0, "Sample from this many of the most likely codes. 0 turns the limit off.", ge=0)
    top_p: float = setting(0.9, "Sample from the smallest set of codes with this total probability.", gt=0, le=1)
    repetition_penalty: float = setting(1.2, "Above 1, a codebook's last 16 codes become less likely.", ge=0.1, le=10)
    history: float = setting(
        0.0, "In an aligned run, the share of its own earlier frames that the model sees.", ge=0, le=1
    )
    seed: int = setting(0, "The same seed and row give the same speech.", ge=0, lt=2**63)


class CodeSampler(graftwork_hf.Sampler):
    """Samples codes for the B rows of a batch, and decides when each row ends."""

    def __init__(self, prompts: Sequence[np.ndarray], options: SamplingOptions, device: torch.device) -> None:
        super().__init__(prompts, options, device)
        # At a low temperature, an end that is likely over several frames but never the likeliest token would not come.
        # So the length is drawn by inverting its cumulative distribution: exactly at temperature 1, the median at 0.
        self._end_below = 0.5 + min(options.temperature, 1) * (self.uniform() - 0.5)
        self._continue_probability = torch.ones_like(self._end_below)

    def draw(self, logits: Tensor, seen: Tensor) -> Tensor:
        """logits [B, C] over valid codes alone, seen [B, frames] of this codebook -> [B]"""
        logits = logits.float()
        if self.options.repetition_penalty != 1:
            # The penalty scales logits, whose level is arbitrary, and far from zero in pretrained models.
            logits = logits - logits.nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(1, keepdim=True)
        return super().draw(logits, seen[:, -PENALTY_WINDOW:])

    def ends(self, end: Tensor, others: Tensor) -> Tensor:
        """Whether each row has ended, given the logits of its end token [B] and of all other valid tokens [B, C]."""
        self._continue_probability *= (others.float().logsumexp(1) - end.float()).sigmoid()
        return self._continue_probability < self._end_below

    def keep(self, rows: list[int]) -> None:
        super().keep(rows)
        index = to_device(torch.tensor(rows), self.device)
        self._end_below, self._continue_probability = self._end_below[index], self._continue_probability[index]
