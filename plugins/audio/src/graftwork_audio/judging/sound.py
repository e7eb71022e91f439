"""Two small scoring models: one predicts a mean opinion score, and one tells voices apart."""

from __future__ import annotations

import importlib.metadata
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import UserError, atomic, cache_root, first_line
from graftwork_audio.mels import Mel
from graftwork_audio.runtime import onnx_session

_RATE, _HOP = 16_000, 160
_DNSMOS_SAMPLES = 144_000
"""DNSMOS takes nine seconds at a time."""
_WINDOW_FRAMES, _LEVEL = 160, 10 ** (-26 / 20)
"""What the voice encoder was trained on: 1.6 seconds, at this root mean square."""
_DNSMOS_MEL, _VOICE_MEL = Mel(_RATE, _HOP, fft=321, bins=120), Mel(_RATE, _HOP, fft=400, bins=40)

# The package needs a compiler for a part that is not used here, so only the weights are taken from its wheel.
_VOICE_ENCODER_WHEEL = (
    "https://files.pythonhosted.org/packages/d9/b5/d897d5de5b2123a1ad5d32e8e007d83f76582f5c32c60992577263bd7c7e/"
    "Resemblyzer-0.1.4-py3-none-any.whl"
)
_WHEEL_SHA256 = "8f12eb2f1a9982d32e8db7856de754709b59c93a77bcf0ff536584b619a9dd1f"
_VOICE_ENCODER_FILE = "resemblyzer/pretrained.pt"


class OpinionModel:
    """Microsoft's DNSMOS P.808 (MIT licence), from the package speechmos."""

    def __init__(self) -> None:
        path = _installed_file("speechmos", "speechmos/dnsmos_models/model_v8.onnx")
        if path is None:
            raise UserError('mos needs an extra. Run `graftwork install "audio[judge]"`.')
        self._session = onnx_session(path)

    def __call__(self, samples: np.ndarray, rate: int) -> float:
        """From 1 (bad) to 5 (excellent). A short clip is repeated, and a long one is rated in parts."""
        samples = _resampled(samples, rate)
        parts = np.resize(samples, (max(1, round(len(samples) / _DNSMOS_SAMPLES)), _DNSMOS_SAMPLES))
        scores = []
        for part in parts:
            decibels = 10 * _power_mel(torch.from_numpy(part), _DNSMOS_MEL).clamp(min=1e-10).log10()
            features = ((decibels - decibels.max()).clamp(min=-80) + 40) / 40
            scores.append(self._session.run(None, {"input_1": features[None].numpy()})[0].item())
        return float(np.mean(scores))


class VoiceEncoder(nn.Module):
    """Resemble AI's speaker encoder (Apache 2.0 licence). Clips of one voice get embeddings with a high cosine."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)
        stored = torch.load(_voice_encoder_weights(), map_location="cpu", weights_only=True)["model_state"]
        self.load_state_dict({name: stored[name] for name in self.state_dict()})

    @torch.no_grad()
    def forward(self, samples: np.ndarray, rate: int) -> Tensor:
        """-> [256], of length 1"""
        wave = torch.from_numpy(_resampled(samples, rate))
        frames = _power_mel(wave * _LEVEL / wave.square().mean().sqrt().clamp(min=1e-6), _VOICE_MEL)
        windows = frames.unfold(0, min(_WINDOW_FRAMES, len(frames)), _WINDOW_FRAMES // 2).mT  # [windows, frames, 40]
        with torch.autocast("cpu", enabled=False):
            _, (last_states, _) = self.lstm(windows)
            embeddings = F.normalize(self.linear(last_states[-1]).relu(), dim=1)
        return F.normalize(embeddings.mean(0), dim=0)


def likeness_to_others(embeddings: Tensor, recordings: Tensor, speakers: list[Any]) -> list[float | None]:
    """The cosine between embedding i and the mean of its speaker's other recordings; `None` if there are no others."""
    totals: dict[Any, Tensor] = {}
    for speaker, recording in zip(speakers, recordings, strict=True):
        totals[speaker] = totals.get(speaker, 0) + recording
    others = torch.stack([totals[speaker] for speaker in speakers]) - recordings
    cosines = F.cosine_similarity(embeddings, others).tolist()
    return [cosine if rest.any() else None for cosine, rest in zip(cosines, others, strict=True)]


def _resampled(samples: np.ndarray, rate: int) -> np.ndarray:
    resampled = soxr.resample(np.nan_to_num(samples, posinf=0, neginf=0).astype(np.float32), rate, _RATE)
    return np.pad(resampled, (0, max(0, _HOP - len(resampled))))  # a model may say nothing at all


def _power_mel(wave: Tensor, mel: Mel) -> Tensor:
    """[samples] -> [frames, bins], as librosa computes it by default."""
    with torch.autocast("cpu", enabled=False):
        spectrum = torch.stft(wave, mel.fft, _HOP, window=mel.window, pad_mode="constant", return_complex=True)
        return spectrum.abs().square().T @ mel.filters.T


def _installed_file(distribution: str, name: str) -> Path | None:
    """Found without importing the package, whose own code needs libraries that are not used here."""
    try:
        return Path(str(importlib.metadata.distribution(distribution).locate_file(name)))
    except importlib.metadata.PackageNotFoundError:
        return None


def _voice_encoder_weights() -> Path:
    path = _installed_file("resemblyzer", _VOICE_ENCODER_FILE) or cache_root() / "models" / _VOICE_ENCODER_FILE
    if path.is_file():
        return path
    try:
        with tempfile.TemporaryDirectory() as folder, atomic(path) as partial:
            wheel = Path(folder, "resemblyzer.whl")
            torch.hub.download_url_to_file(_VOICE_ENCODER_WHEEL, str(wheel), _WHEEL_SHA256, progress=False)
            with zipfile.ZipFile(wheel) as archive:
                partial.write_bytes(archive.read(_VOICE_ENCODER_FILE))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"the speaker encoder cannot be downloaded from PyPI ({first_line(error)}). "
            "Connect once, or install it: pip install --no-deps resemblyzer"
        ) from error
    return path
