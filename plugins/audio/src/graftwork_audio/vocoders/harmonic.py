"""A vocoder without weights, for models that predict pitch: pulses and noise, filtered until they have the mel.

A pulse train at the predicted pitch gets the minimum phase of the mel's envelope. Noise is mixed in where the speech is
unvoiced, and above 5 kHz. The spectrum is then corrected four times to match the mel.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from graftwork_audio.mels import Mel
from graftwork_audio.pitch import HIGHEST, LOWEST, pulse_train
from graftwork_audio.vocoders import ModuleVocoder, bounded
from graftwork_audio.vocoders.fourier import Fourier, covered_filters, filter_shares

_ROUNDS = 4
_NOISY_ABOVE, _TRANSITION = 5000.0, 700.0
"""Hz. Even voiced speech is mostly noise at high frequencies."""
_ENVELOPE_SECONDS = 0.005
"""The envelope's cepstrum fades out by this delay, so that it has formants and no harmonics."""
_NOISE_FRAMES = 127
"""This many frames of noise are stored and repeated, because an ONNX graph cannot draw torch's random numbers."""


class _SourceFilter(nn.Module):
    """T frames, and the F frequencies that the mel filters cover. A spectrum is [T, 2F]; see `Fourier`."""

    filters: Tensor
    shares: Tensor
    minimum_phase: Tensor
    periodic: Tensor
    noise: Tensor

    def __init__(self, mel: Mel) -> None:
        super().__init__()
        self.rate, self.hop, self.fft = mel.sample_rate, mel.hop, mel.fft
        filters = covered_filters(mel)
        frequencies = filters.shape[1]
        hertz = torch.arange(frequencies) * mel.sample_rate / mel.fft
        self.fourier = Fourier(mel.window, mel.hop, frequencies)
        self.register_buffer("filters", filters)
        self.register_buffer("shares", filter_shares(filters))
        self.register_buffer("minimum_phase", _minimum_phase(mel)[:, :frequencies].clone())
        self.register_buffer("periodic", torch.sigmoid((_NOISY_ABOVE - hertz) / _TRANSITION))
        self.register_buffer("noise", torch.randn(_NOISE_FRAMES, mel.hop, generator=torch.Generator().manual_seed(0)))

    def forward(self, mel: Tensor, pitch: Tensor) -> Tensor:
        """[T, bins], [T, 2] -> [T × hop]"""
        log_mel, pitch, frames = bounded(mel), pitch.float(), mel.shape[0]
        coverage = self.fourier.coverage(frames).clamp(min=1e-2)  # [rows, hop], like all samples in this class
        rows = torch.arange(coverage.shape[0], device=mel.device)
        pulses = self.fourier.to_spectrum(self.pulses(pitch[:, 0], rows), frames)
        noise = self.fourier.to_spectrum(self.noise[rows % _NOISE_FRAMES], frames)

        # A vocal tract rings after each pulse. Without that phase, a voice buzzes.
        pulses = _rotated(pulses, log_mel @ self.minimum_phase)
        periodic = (pitch[:, 1:].clamp(0, 1) * self.periodic).repeat(1, 2)
        spectrum = periodic.sqrt() * pulses + (1 - periodic).sqrt() * noise

        # Overlapping frames blur each other's gains, so the sound is analysed and corrected a few times.
        wanted = log_mel.exp()
        samples = self.fourier.to_samples(self.match_mel(spectrum, wanted)) / coverage
        for _ in range(_ROUNDS - 1):
            spectrum = self.fourier.to_spectrum(samples, frames)
            samples = self.fourier.to_samples(self.match_mel(spectrum, wanted)) / coverage
        start = (self.fft - self.hop) // 2
        return samples.flatten()[start : start + frames * self.hop]

    def pulses(self, hertz: Tensor, rows: Tensor) -> Tensor:
        """F0 at the frames' centres [T] -> samples [rows, hop]"""
        hertz = hertz.nan_to_num(LOWEST).clamp(LOWEST, HIGHEST)
        within = torch.arange(self.hop, device=hertz.device)
        position = (rows[:, None] + (within - self.fft / 2) / self.hop).clamp(min=0)  # in frames
        before = position.floor().long()
        last = hertz.shape[0] - 1
        earlier, later = hertz[before.clamp(max=last)], hertz[(before + 1).clamp(max=last)]
        per_sample = earlier + (later - earlier) * (position - before)
        cycles = (per_sample / self.rate).cumsum(1)
        # Whole cycles are dropped between rows, or float32 would lose the phase in a long sentence.
        gained = cycles[:, -1:] - cycles[:, -1:].round()
        return pulse_train(cycles + (gained.cumsum(0) - gained), per_sample, self.rate)

    def match_mel(self, spectrum: Tensor, wanted: Tensor) -> Tensor:
        real, imaginary = spectrum.chunk(2, 1)
        found = (real * real + imaginary * imaginary + 1e-14).sqrt() @ self.filters.T
        return spectrum * ((wanted / found) @ self.shares).repeat(1, 2)


def _rotated(spectrum: Tensor, angles: Tensor) -> Tensor:
    real, imaginary = spectrum.chunk(2, 1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], 1)


def _minimum_phase(mel: Mel) -> Tensor:
    """[bins, fft // 2 + 1]: the linear map from a log-mel to the phase of its envelope's minimum-phase filter."""
    peaks = mel.filters.argmax(1)
    shares = mel.filters.clone()
    shares[0, : peaks[0] + 1] += 1  # the envelope is flat beyond the outer filters
    shares[-1, peaks[-1] :] += 1
    cepstra = torch.fft.irfft(filter_shares(shares), mel.fft)
    delays = torch.arange(mel.fft) / (_ENVELOPE_SECONDS * mel.sample_rate)
    causal = torch.where((delays > 0) & (delays < 1), 1 + (torch.pi * delays).cos(), 0)
    phases: Tensor = torch.fft.rfft(cepstra * causal).imag
    return phases


class Harmonic(ModuleVocoder):
    needs_pitch = True

    def __init__(self, mel: Mel, path: Path | None) -> None:
        super().__init__(mel, path)
        self.refuse_weights("harmonic")
        self.network = _SourceFilter(mel)
