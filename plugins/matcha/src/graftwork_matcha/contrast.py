"""Restores the variance that regression removes from a mel. Rows are frames; see `clips`."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from graftwork_audio.mels import cosine_basis
from graftwork_matcha.clips import Clips

_MAX_GAIN = 3.0
_MIN_VARIANCE = 1e-4


class Contrast(nn.Module):
    """A gain for each cepstral coefficient, which makes it vary within a clip as much as it does in the recordings.

    Where a model is unsure it predicts the average, so its formants are too flat, and the voice is muffled. This is
    the global variance of Toda and Tokuda (2007). The gains are learned beside the model, and shrink as it improves.
    """

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(bins))
        self.cosines = nn.Buffer(cosine_basis(bins, "cpu"), persistent=False)

    def forward(self, mels: Tensor, clips: Clips) -> Tensor:
        """[M, bins] -> [M, bins], with each clip's mean unchanged"""
        gain = self.log_gain.float().exp().clamp(max=_MAX_GAIN)
        with torch.autocast(mels.device.type, enabled=False):
            return mels + (self._deviations(mels, clips) * (gain - 1)) @ self.cosines.T

    def loss(self, predicted: Tensor, real: Tensor, clips: Clips) -> Tensor:
        """A sum over clips and coefficients. It trains the gains alone."""
        with torch.no_grad(), torch.autocast(real.device.type, enabled=False):
            predicted_variance = clips.mean(self._deviations(predicted, clips).square())
            real_variance = clips.mean(self._deviations(real, clips).square())
            log_ratio = 0.5 * ((real_variance + _MIN_VARIANCE) / (predicted_variance + _MIN_VARIANCE)).log()
        return (self.log_gain - log_ratio.clamp(max=math.log(_MAX_GAIN))).square().sum()

    def _deviations(self, mels: Tensor, clips: Clips) -> Tensor:
        return (mels - clips.spread(clips.mean(mels))) @ self.cosines
