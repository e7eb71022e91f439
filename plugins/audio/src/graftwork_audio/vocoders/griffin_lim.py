"""A vocoder without weights: undo the mel filters, then search for phases that fit."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import ModuleVocoder, bounded
from graftwork_audio.vocoders.fourier import Fourier, covered_filters, filter_shares, overlap_add

_UNMIXING_ROUNDS, _PHASE_ROUNDS, _MOMENTUM = 30, 48, 0.95
_INITIAL_PHASE_FRAMES = 127
"""This many frames of random phases are stored and repeated, because an ONNX graph cannot draw torch's numbers."""


class _FastFourier(nn.Module):
    """Like `Fourier`, but by FFT. It is a module because a server can pause or cancel work only at a module call."""

    window: Tensor

    def __init__(self, window: Tensor, hop: int, frequencies: int) -> None:
        super().__init__()
        self.hop, self.frequencies = hop, frequencies
        self.register_buffer("window", window.clone())

    def forward(self, samples: Tensor, frames: int) -> Tensor:
        windows = samples.flatten().unfold(0, len(self.window), self.hop)[:frames]
        spectrum: Tensor = torch.fft.rfft(windows * self.window)
        return spectrum[:, : self.frequencies]

    def to_samples(self, spectrum: Tensor) -> Tensor:
        return overlap_add(torch.fft.irfft(spectrum, len(self.window)) * self.window, self.hop)


class _Search(nn.Module):
    """T frames, and the F frequencies that the mel filters cover."""

    filters: Tensor
    initial_phases: Tensor

    def __init__(self, mel: Mel) -> None:
        super().__init__()
        # Windows constrain each other's phases well only if they overlap by three quarters. If not, double the frames.
        self.oversampling = 2 if mel.fft < 4 * mel.hop and mel.hop % 2 == 0 else 1
        self.hop = mel.hop // self.oversampling
        self.register_buffer("filters", covered_filters(mel))
        frequencies = self.filters.shape[1]
        self.fast = _FastFourier(mel.window, self.hop, frequencies)
        phases = torch.rand(_INITIAL_PHASE_FRAMES, frequencies, generator=torch.Generator().manual_seed(0))
        self.register_buffer("initial_phases", 2 * torch.pi * phases)

    def forward(self, mel: Tensor) -> Tensor:
        log_mel = bounded(mel)
        if self.oversampling > 1:
            log_mel = F.interpolate(log_mel.T[None], scale_factor=self.oversampling, mode="linear")[0].T
        frames, window = log_mel.shape[0], self.fast.window
        coverage = overlap_add(window.square().expand(frames, -1), self.hop).clamp(min=1e-2)
        phases = self.initial_phases[torch.arange(frames, device=mel.device) % _INITIAL_PHASE_FRAMES]
        samples = self.search(self.magnitudes(log_mel.exp()), phases, coverage).flatten()
        start = (len(window) - self.hop) // 2
        return samples[start : start + frames * self.hop]

    def magnitudes(self, mel: Tensor) -> Tensor:
        """[T, bins] -> a spectrum [T, F] with that mel. Multiplicative updates keep it smooth and positive."""
        shares = filter_shares(self.filters)
        magnitudes = (mel / self.filters.sum(1)) @ shares
        for _ in range(_UNMIXING_ROUNDS):
            magnitudes = magnitudes * ((mel / (magnitudes @ self.filters.T).clamp(min=1e-12)) @ shares)
        return magnitudes

    def search(self, magnitudes: Tensor, phases: Tensor, coverage: Tensor) -> Tensor:
        """Griffin and Lim's iteration, with momentum."""
        wanted = torch.polar(magnitudes, phases)
        previous = torch.zeros_like(wanted)
        for _ in range(_PHASE_ROUNDS):
            found = self.fast(self.fast.to_samples(wanted) / coverage, len(magnitudes))
            ahead, previous = torch.view_as_real(found - _MOMENTUM / (1 + _MOMENTUM) * previous), found
            scale = magnitudes * (ahead[..., 0].square() + ahead[..., 1].square() + 1e-20).rsqrt()
            wanted = torch.view_as_complex(ahead * scale[..., None])
        return self.fast.to_samples(wanted) / coverage


class _SearchInGraph(_Search):
    """The same search for ONNX: without complex numbers or FFTs, and with a loop that the export does not unroll."""

    def __init__(self, mel: Mel) -> None:
        super().__init__(mel)
        self.fourier = Fourier(mel.window, self.hop, self.filters.shape[1])

    def search(self, magnitudes: Tensor, phases: Tensor, coverage: Tensor) -> Tensor:
        def advance(rounds: Tensor, wanted: Tensor, previous: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            found = self.fourier.to_spectrum(self.fourier.to_samples(wanted) / coverage, wanted.shape[0])
            real, imaginary = (found - _MOMENTUM / (1 + _MOMENTUM) * previous).chunk(2, 1)
            scale = magnitudes * (real * real + imaginary * imaginary + 1e-20).rsqrt()
            return rounds + 1, torch.cat([real * scale, imaginary * scale], 1), found

        wanted = torch.cat([magnitudes * phases.cos(), magnitudes * phases.sin()], 1)
        start = (torch.tensor(0), wanted, torch.zeros_like(wanted))
        _, wanted, _ = torch.while_loop(lambda rounds, *_: rounds < _PHASE_ROUNDS, advance, start)
        return self.fourier.to_samples(wanted) / coverage


class GriffinLim(ModuleVocoder):
    def __init__(self, mel: Mel, path: Path | None) -> None:
        super().__init__(mel, path)
        self.refuse_weights("griffin-lim")
        self.network = _Search(mel)

    def exportable(self) -> nn.Module:
        return _SearchInGraph(self.mel)
