"""Predicts pitch, and gives its harmonics to the layers that make the mel. Rows are frames."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from graftwork_audio.mels import Mel
from graftwork_audio.pitch import HIGHEST, LOWEST, harmonic_table

LOG_F0_CENTRE = math.log(LOWEST * HIGHEST) / 2
"""The model predicts log-F0 relative to this."""


def to_pitch(predicted: Tensor, semitones: float = 0.0) -> Tensor:
    """The predictor's log-F0 and voicing logit [M, 2] -> F0 in Hz and voicing from 0 to 1 [M, 2]"""
    hertz = (predicted[:, 0] + LOG_F0_CENTRE + semitones * math.log(2) / 12).exp().clamp(LOWEST, HIGHEST)
    voicing = torch.sigmoid(3 * predicted[:, 1])  # in training, nearly every frame is fully voiced or not at all
    return torch.stack([hertz, voicing], 1)


class Harmonics(nn.Module):
    """The ripple that each frame's pitch leaves in its normalised mel.

    A small model cannot learn where the harmonics of every pitch fall. It averages over them, which sounds raspy.
    """

    def __init__(self, mel: Mel) -> None:
        super().__init__()
        with torch.device("cpu"):
            self.table = nn.Buffer(harmonic_table(mel) / mel.std, persistent=False)

    def forward(self, hertz: Tensor) -> Tensor:
        """[M] -> [M, bins], interpolated between the table's rows"""
        last = self.table.shape[0] - 1
        place = (hertz / LOWEST).log().nan_to_num(0.0) * (last / math.log(HIGHEST / LOWEST))
        below = place.floor().clamp(0, last - 1).long()
        lower, upper = self.table[below], self.table[below + 1]
        return lower + (upper - lower) * (place - below)[:, None]
