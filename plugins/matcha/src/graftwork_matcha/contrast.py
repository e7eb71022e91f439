"""Restoring the variance that regression takes from a mel. Rows are frames; see `clips`."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from graftwork_audio.mels import cosine_basis
from graftwork_matcha.clips import Clips

_MOST_GAIN = 3.0
_LEAST_VARIANCE = 1e-4


class Contrast(nn.Module):
    """A gain for each cepstral coefficient, which makes it vary within a clip as much as it does in the recordings.

    Where a model is unsure it predicts the average, so its formants are too flat, and the voice is muffled. This is
    the global variance of Toda and Tokuda (2007). The gains are learned beside the model, and shrink as it improves.
    """

    cosines: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(bins))
        self.register_buffer("cosines", cosine_basis(bins, "cpu"), persistent=False)

    def forward(self, mels: Tensor, clips: Clips) -> Tensor:
        """[M, bins] -> [M, bins], with each clip's mean unchanged"""
        gain = self.log_gain.float().exp().clamp(max=_MOST_GAIN)
        with torch.autocast(mels.device.type, enabled=False):
            return mels + (self._deviations(mels, clips) * (gain - 1)) @ self.cosines.T

    def loss(self, predicted: Tensor, real: Tensor, clips: Clips) -> Tensor:
        """A sum over clips and coefficients. It trains the gains alone."""
        with torch.no_grad(), torch.autocast(real.device.type, enabled=False):
            found, wanted = (clips.mean(self._deviations(mels, clips).square()) for mels in (predicted, real))
            log_ratio = 0.5 * ((wanted + _LEAST_VARIANCE) / (found + _LEAST_VARIANCE)).log()
        return (self.log_gain - log_ratio.clamp(max=math.log(_MOST_GAIN))).square().sum()

    def _deviations(self, mels: Tensor, clips: Clips) -> Tensor:
        return (mels - clips.spread(clips.mean(mels))) @ self.cosines
