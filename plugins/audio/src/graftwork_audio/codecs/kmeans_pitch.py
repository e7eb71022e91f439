"""Residual k-means over each frame's spectral envelope and pitch. T frames.

The harmonics of a mel move with the pitch, so plain k-means spends most of its codes on one vowel at many pitches.
Here they are taken out before quantising, and put back from the pitch.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork_audio.codecs.kmeans import KMeans
from graftwork_audio.mels import Mel, cosine_basis
from graftwork_audio.pitch import HIGHEST, LOWEST, harmonic_table, track_pitch
from graftwork_audio.vocoders import VocoderOptions, load_vocoder

_CEPSTRA = 32
_PITCH_WEIGHT, _VOICING_WEIGHT = 10.0, 3.0
"""The weights of log-F0 and voicing in the distance between frames, relative to the cepstrum."""
_PITCH_WINDOW, _ENVELOPE_WINDOW = 7, 3
"""The lengths, in frames, of the windows that smooth out quantisation errors."""
_VOICED_ABOVE = 0.4
_MAX_GAIN = 3.0


class PitchKMeans(KMeans):
    @staticmethod
    def analyse(mel: Mel, samples: np.ndarray) -> Tensor:
        cosines, weights, _ = _tables(mel)
        if len(samples) < mel.hop:
            return torch.zeros(0, len(weights))
        hertz, voicing = torch.from_numpy(track_pitch(samples, mel)).T
        envelope = torch.from_numpy(mel(samples)) - mel.mean - _ripple(mel, hertz, voicing)
        return torch.column_stack([envelope @ cosines, (hertz / LOWEST).log(), voicing]) * weights

    def synthesise(self, frames: Tensor, options: VocoderOptions | None) -> Tensor:
        vocoder = load_vocoder(self.mel, options, has_pitch=True)
        if not len(frames):
            return torch.zeros(0)
        cosines, weights, _ = _tables(self.mel)
        log_pitch, voicing = (frames / weights)[:, -2:].split(1, 1)
        hertz = (LOWEST * _smoothed(log_pitch, _PITCH_WINDOW)[:, 0].exp()).clamp(LOWEST, HIGHEST)
        voicing = _smoothed((voicing > _VOICED_ABOVE).float(), _ENVELOPE_WINDOW)[:, 0]
        frames = self._restore_variance(_smoothed(frames, _ENVELOPE_WINDOW))
        envelope = (frames / weights)[:, :-2] @ cosines.T + self.mel.mean
        return vocoder.with_pitch(envelope + _ripple(self.mel, hertz, voicing), torch.stack([hertz, voicing], 1))

    def _restore_variance(self, frames: Tensor) -> Tensor:
        """Centres are averages, so their formants are too flat. This is Toda and Tokuda's global variance (2007)."""
        assert self.spread is not None
        gains = (self.spread / frames.std(0, correction=0).clamp(min=1e-6)).clamp(1, _MAX_GAIN)
        gains[:2] = 1  # loudness and tilt depend on how much of a clip is silence
        return frames.mean(0) + gains * (frames - frames.mean(0))


@functools.lru_cache(maxsize=2)
def _tables(mel: Mel) -> tuple[Tensor, Tensor, Tensor]:
    """The cepstrum's basis, the weight of each of a frame's values, and the ripple of each pitch."""
    cosines = cosine_basis(mel.bins)[:, :_CEPSTRA]
    # The first coefficients, loudness and spectral tilt, vary most but say least about which sound it is.
    cepstral_weights = ((torch.arange(cosines.shape[1]) + 1) / 4).clamp(max=1)
    return cosines, torch.cat([cepstral_weights, torch.tensor([_PITCH_WEIGHT, _VOICING_WEIGHT])]), harmonic_table(mel)


def _ripple(mel: Mel, hertz: Tensor, voicing: Tensor) -> Tensor:
    """[T], [T] -> [T, bins]"""
    table = _tables(mel)[2]
    rows = (hertz / LOWEST).log() * ((len(table) - 1) / math.log(HIGHEST / LOWEST))
    return voicing[:, None] * table[rows.round().long()]


def _smoothed(values: Tensor, frames: int) -> Tensor:
    """[T, C] -> [T, C], under a Hann window."""
    window = torch.hann_window(frames + 2, periodic=False)[1:-1]
    padded = F.pad(values.T[None], (frames // 2, frames // 2), "replicate")[0]
    return (padded.unfold(1, frames, 1) @ (window / window.sum())).T
