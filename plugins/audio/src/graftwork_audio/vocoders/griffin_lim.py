"""A vocoder without weights: undo the mel filters, then search for phases that fit."""

from __future__ import annotations

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import UserError
from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import Vocoder

_UNMIXING_ROUNDS, _PHASE_ROUNDS, _MOMENTUM = 30, 48, 0.95
_LOUDEST = 6.0  # above any log-mel of sound in [-1, 1]; an untrained model's may overflow


class _Spectrum(nn.Module):
    """A module, because a server can pause or drop long work only where one is called."""

    def __init__(self, window: Tensor, hop: int) -> None:
        super().__init__()
        self.window, self.hop = window, hop

    def forward(self, samples: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfft(samples.unfold(0, len(self.window), self.hop) * self.window)
        return spectrum


class GriffinLim(Vocoder):
    """Griffin and Lim's iteration, with momentum."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        if path:
            raise UserError(f"vocoder_path={path}: griffin-lim takes no weights. Add vocoder=hifigan, or leave it out.")
        super().__init__(mel, path)

    def __call__(self, mel: Tensor) -> Tensor:
        if not len(mel):
            return mel.new_zeros(0, dtype=torch.float32)
        with torch.autocast(mel.device.type, enabled=False):
            # Only windows that overlap by three quarters constrain each other's phases well: add frames between.
            finer = 2 if self.mel.fft < 4 * self.mel.hop and self.mel.hop % 2 == 0 else 1
            bounded = mel.float().nan_to_num(-20).clamp(-20, _LOUDEST)
            frames = F.interpolate(bounded.T[None], scale_factor=finer, mode="linear")[0].T
            return self._samples(self._magnitudes(frames.exp()), self.mel.hop // finer)

    def _magnitudes(self, mel: Tensor) -> Tensor:
        """[T, bins] -> a spectrum [T, F] with that mel. Multiplicative updates keep it smooth and positive."""
        filters = self.mel.filters.to(mel.device)
        shares = filters / filters.sum(0).clamp(min=1e-12)
        magnitudes = (mel / filters.sum(1)) @ shares
        for _ in range(_UNMIXING_ROUNDS):
            magnitudes = magnitudes * ((mel / (magnitudes @ filters.T).clamp(min=1e-12)) @ shares)
        return magnitudes

    def _samples(self, magnitudes: Tensor, hop: int) -> Tensor:
        fft, window = self.mel.fft, self.mel.window.to(magnitudes.device)
        count, hops = len(magnitudes), math.ceil(fft / hop)

        def overlap_add(frames: Tensor) -> Tensor:
            parts = F.pad(frames, (0, hops * hop - fft)).view(count, hops, hop)
            total = frames.new_zeros(count + hops - 1, hop)
            for shift in range(hops):
                total[shift : shift + count] += parts[:, shift]
            return total.flatten()[: (count - 1) * hop + fft]

        coverage = overlap_add(window.square().expand(count, -1)).clamp(min=1e-2)

        def to_samples(phases: Tensor) -> Tensor:
            return overlap_add(torch.fft.irfft(magnitudes * phases.sgn(), fft) * window) / coverage

        generator = torch.Generator().manual_seed(0)
        phases = torch.randn(magnitudes.shape, dtype=torch.complex64, generator=generator).to(magnitudes.device)
        previous, analyse = torch.zeros_like(phases), _Spectrum(window, hop)
        for _ in range(_PHASE_ROUNDS):
            spectrum = analyse(to_samples(phases))
            phases, previous = spectrum + _MOMENTUM * (spectrum - previous), spectrum
        start = (fft - hop) // 2
        return to_samples(phases)[start : start + count * hop]
