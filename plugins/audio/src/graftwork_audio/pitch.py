"""Pitch (F0) and voicing for each frame of a mel, and what a given pitch looks like in a mel."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork_audio.mels import Mel

__all__ = ["HIGHEST", "LOWEST", "harmonic_table", "track_pitch"]

LOWEST, HIGHEST = 50.0, 600.0
"""The range of speaking voices, in Hz."""
_DEFAULT_PITCH = 150.0  # for a clip in which nothing is voiced
_TABLE_ROWS = 512
_NOISE_FLOOR = 0.05  # real voices have noise between their harmonics


def track_pitch(samples: np.ndarray, mel: Mel) -> np.ndarray:
    """Samples at the mel's rate -> [frames, 2]: F0 in Hz, interpolated where unvoiced, and voicing from 0 to 1."""
    found = _detector().detect(samples, mel.sample_rate, LOWEST, HIGHEST)
    is_voiced = found.confidence >= 0.5
    times = (np.arange(len(samples) // mel.hop) + 0.5) * mel.hop / mel.sample_rate
    if is_voiced.any():
        hertz = np.exp(np.interp(times, found.timestamps[is_voiced], np.log(found.pitch_hz[is_voiced])))
    else:
        hertz = np.full_like(times, _DEFAULT_PITCH)
    voicing = np.interp(times, found.timestamps, is_voiced)
    return np.stack([hertz.clip(LOWEST, HIGHEST), voicing], 1).astype(np.float32)


def harmonic_table(mel: Mel) -> Tensor:
    """[rows, bins]: the ripple that harmonics leave in a log-mel, for log-spaced pitches from LOWEST to HIGHEST."""
    hertz = torch.logspace(math.log10(LOWEST), math.log10(HIGHEST), _TABLE_ROWS)[:, None, None]
    offsets = torch.arange(4)[:, None] / 4  # average over where a pulse falls in the window
    cycles = offsets + hertz * torch.arange(mel.fft) / mel.sample_rate  # [rows, offsets, fft]
    magnitudes = torch.fft.rfft(pulse_train(cycles, hertz, mel.sample_rate) * mel.window).abs().mean(1)
    flat = mel.filters.sum(1) * mel.window.norm()  # white noise of the same power
    return (magnitudes @ mel.filters.T / flat + _NOISE_FLOOR).log()


def pulse_train(cycles: Tensor, hertz: Tensor, rate: int) -> Tensor:
    """The sum of all harmonics below Nyquist, equally strong and of total power 1. `cycles` is the phase in periods."""
    count = (rate / 2 / hertz).floor()
    angle = math.pi * (cycles - cycles.round())
    angle = torch.where(angle.abs() < 1e-6, 1e-6, angle)
    cosines = ((2 * count + 1) * angle).sin() / angle.sin() - 1  # twice the sum of the harmonics, in closed form
    return cosines / (2 * count).sqrt()


@functools.cache
def _detector() -> Any:
    from swift_f0 import SwiftF0

    return SwiftF0(threads=1, spin=False)  # clips are tracked in parallel
