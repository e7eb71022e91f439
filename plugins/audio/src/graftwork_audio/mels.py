"""Log-mel spectrograms as Matcha-TTS and HiFi-GAN define them, and their statistics."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from graftwork import Assets, Example, Settings, UserError, setting, track
from graftwork_audio.waves import MAX_RATE, MIN_RATE, in_parallel, load_audio

__all__ = ["Mel", "MelSettings", "cosine_basis"]

_FLOOR = 1e-5
_CLIPS_FOR_STATISTICS = 4096


class MelSettings(Settings):
    """What the user asks for, usually as `task.mel`. `Mel.fit` fills in the rest from the corpus."""

    sample_rate: int | None = setting(
        None,
        "The sample rate in Hz; other audio is resampled. By default, the corpus's most common one, up to 22,050.",
        ge=MIN_RATE,
        le=MAX_RATE,
    )
    hop: int | None = setting(
        None, "The number of samples between frames. By default, 256 at 22,050 Hz, and otherwise 16 ms.", ge=8, le=8192
    )
    fft: int | None = setting(
        None,
        "The window size in samples, at least two hops. By default, 1,024 at 22,050 Hz, and otherwise 32 ms.",
        ge=16,
        le=16384,
    )
    bins: int | None = setting(None, "The number of mel filters. By default 80, or 64 below 16 kHz.", ge=1, le=512)
    f_min: float | None = setting(None, "The lowest frequency, in Hz. By default, 0.", ge=0)
    f_max: float | None = setting(
        None, "The highest frequency, in Hz. By default, half the sample rate, up to 8,000.", gt=0
    )


@dataclass(frozen=True)
class Mel:
    """One definition of the spectrogram, with a corpus's statistics. The defaults are the usual ones for LJSpeech."""

    sample_rate: int = 22050
    hop: int = 256
    fft: int = 1024
    bins: int = 80
    f_min: float = 0.0
    f_max: float = 8000.0
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[samples] -> natural-log magnitudes [samples // hop, bins], not normalised."""
        if len(samples) < self.hop:
            return np.empty((0, self.bins), np.float32)
        padded = np.pad(samples.astype(np.float32, copy=False), self.padding, "reflect")
        with torch.autocast("cpu", enabled=False):
            spectrum = torch.fft.rfft(torch.from_numpy(padded).unfold(0, self.fft, self.hop) * self.window)
            magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
            return np.asarray((magnitude @ self.filters.T).clamp(min=_FLOOR).log().numpy())

    def of_file(self, path: str) -> np.ndarray:
        """The normalised mel of an audio file, [frames, bins]."""
        return self.normalise(self(load_audio(path, self.sample_rate)))

    def normalise(self, mel: np.ndarray) -> np.ndarray:
        """From a log-mel to a model's scale."""
        return (mel - self.mean) / self.std

    def denormalise(self, mel: torch.Tensor) -> torch.Tensor:
        """From a model's scale back to what a vocoder takes."""
        return mel.float() * self.std + self.mean

    @property
    def padding(self) -> tuple[int, int]:
        """Samples added before and after a clip, so that frame j is centred on hop j."""
        return (self.fft - self.hop) // 2, (self.fft - self.hop + 1) // 2

    @functools.cached_property
    def window(self) -> torch.Tensor:
        return torch.hann_window(self.fft)

    @functools.cached_property
    def filters(self) -> torch.Tensor:
        """[bins, fft // 2 + 1]: triangles of equal area, evenly spaced on Slaney's scale."""
        corners = _to_hertz(np.linspace(_to_mels(self.f_min), _to_mels(self.f_max), self.bins + 2))[:, None]
        low, peak, high = corners[:-2], corners[1:-1], corners[2:]
        hertz = np.fft.rfftfreq(self.fft, 1 / self.sample_rate)
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
        return torch.from_numpy(triangles * 2 / (high - low)).float()

    def store(self, assets: Assets) -> None:
        assets.save("mel", asdict(self))

    @classmethod
    def load(cls, assets: Assets) -> Mel:
        return cls(**assets.load("mel"))

    @classmethod
    def derive(cls, settings: MelSettings, corpus_rate: int) -> Mel:
        """Complete `settings` with the defaults for audio at `corpus_rate`. The statistics are not measured yet."""
        default = cls()
        rate = settings.sample_rate or min(corpus_rate, default.sample_rate)
        hop = settings.hop or (default.hop if rate == default.sample_rate else 2 * round(0.008 * rate))
        fft = settings.fft or max(2 * hop, default.fft if rate == default.sample_rate else 4 * round(0.008 * rate))
        bins = settings.bins or (64 if rate < 16000 else 80)
        mel = cls(rate, hop, fft, bins, settings.f_min or 0.0, settings.f_max or min(rate / 2, 8000.0))
        if not mel.f_min < mel.f_max <= rate / 2:
            raise UserError(
                f"task.mel.f_max: it must lie above f_min, and at most at {rate / 2:g}, half the sample rate."
            )
        if fft < 2 * hop:
            raise UserError(
                f"task.mel.fft: a window of {fft} must cover two hops of {hop}. Raise it, or lower the hop."
            )
        if not mel.filters.any(1).all():
            raise UserError(f"task.mel.bins: {bins} are too many for an fft of {fft}. Lower them, or raise the fft.")
        return mel

    @classmethod
    def fit(cls, assets: Assets, settings: MelSettings, examples: Iterable[Example]) -> Mel:
        """For `Task.fit`: store the definition and the corpus's statistics. A base model's are kept."""
        if "mel" in assets:
            return cls.load(assets)
        clips = [(example.values["audio"], example.values["rate"]) for example in examples if "audio" in example.values]
        if not clips:
            raise UserError("--data: no row has audio, so there is nothing to fit mels on.")
        mel = cls.derive(settings, statistics.mode(rate for _, rate in clips))
        paths = [path for path, _ in clips[:: math.ceil(len(clips) / _CLIPS_FOR_STATISTICS)]]

        def moments(path: str) -> np.ndarray:
            values = mel.of_file(path).astype(np.float64)
            return np.array([values.size, values.sum(), np.square(values).sum()])

        measured = track(in_parallel(moments, paths), "Measuring mels", len(paths))
        count, total, squares = sum(measured, np.zeros(3)).tolist()
        mean = total / max(count, 1)
        # Rounded, so that the number of threads cannot change the assets.
        mel = replace(mel, mean=round(mean, 5), std=round(max(squares / max(count, 1) - mean**2, 1e-4) ** 0.5, 5))
        mel.store(assets)
        return mel


def cosine_basis(bins: int, device: torch.device | str = "cpu") -> torch.Tensor:
    """[bins, bins]: the orthonormal DCT, which takes a log-mel to its cepstrum."""
    order = torch.arange(bins, device=device)
    cosines = torch.cos(math.pi * (order[:, None] + 0.5) * order / bins)
    return cosines / cosines.square().sum(0).sqrt()


# Slaney's scale is linear up to 1 kHz (15 mels); above, each 27 mels multiply the frequency by 6.4.
def _to_mels(hertz: float) -> float:
    return hertz * 15 / 1000 if hertz < 1000 else 15 + 27 * math.log(hertz / 1000, 6.4)


def _to_hertz(mels: np.ndarray) -> np.ndarray:
    return np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
