"""Vocos: ConvNeXt blocks that predict each frame's spectrum, at the frames' own rate. T frames."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn

from graftwork import Base, UserError, first_line
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.extras import require_extra
from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import ModuleVocoder
from graftwork_audio.vocoders.fourier import Fourier

log = logging.getLogger("graftwork")

DEFAULT_WEIGHTS = "BSC-LT/vocos-mel-22khz"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class _Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.dwconv, self.norm = nn.Conv1d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width, 1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        mixed = self.norm(self.dwconv(states.T[None])[0].T)
        return states + self.gamma * self.pwconv2(F.gelu(self.pwconv1(mixed)))


class _Network(nn.Module):
    """The layers have the names of the released files, without the prefixes `backbone.` and `head.`."""

    def __init__(self, mel: Mel, width: int, inner: int, layers: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Conv1d(mel.bins, width, 7, padding=3), nn.LayerNorm(width, 1e-6)
        self.convnext = nn.Sequential(*(_Block(width, inner) for _ in range(layers)))
        self.final_layer_norm, self.out = nn.LayerNorm(width, 1e-6), nn.Linear(width, mel.fft + 2)
        self.fourier, self.hop, self.margin = Fourier(mel.window, mel.hop, mel.fft // 2 + 1), mel.hop, mel.padding[0]

    def forward(self, mel: Tensor) -> Tensor:
        """[T, bins] -> [T × hop]"""
        frames, states = mel.shape[0], self.norm(self.embed(mel.T[None])[0].T)
        level, phase = self.out(self.final_layer_norm(self.convnext(states))).chunk(2, 1)
        magnitude = level.exp().clamp(max=100.0)
        samples = self.fourier.to_samples(torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1))
        samples = samples / self.fourier.coverage(frames).clamp(min=1e-11)
        return samples.flatten()[self.margin : self.margin + frames * self.hop]


class Vocos(ModuleVocoder):
    """From a folder or hub repository with config.yaml and the weights, as the package `vocos` reads them."""

    takes_hub_names = True

    def __init__(self, mel: Mel, path: Path | None) -> None:
        location = path or Path(DEFAULT_WEIGHTS)
        super().__init__(mel, location)
        if path is None:
            self.require(sample_rate=22050, hop=256, fft=1024, bins=80, f_min=0, f_max=8000)  # before any download
        config_file, weights_file = _local_files(location) if location.is_absolute() else _download(location.as_posix())
        try:
            config = yaml.safe_load(config_file.read_bytes())
            features, sizes, head = (config[part]["init_args"] for part in ("feature_extractor", "backbone", "head"))
            self._require_same_mels(features, head)
            with torch.random.fork_rng([]):
                self.network = _Network(mel, sizes["dim"], sizes["intermediate_dim"], sizes["num_layers"]).eval()
            is_pickle = weights_file.suffix != ".safetensors"
            stored = load_checkpoint(weights_file) if is_pickle else safetensors.torch.load_file(weights_file)
            used = (key for key in stored if key.startswith(("backbone.", "head.out.")))
            self.network.load_state_dict({key.partition(".")[2]: stored[key] for key in used})
        except (KeyError, OSError, RuntimeError, TypeError, yaml.YAMLError, safetensors.SafetensorError) as error:
            raise UserError(
                f"vocoder_path={self.path}: this is not a Vocos model for mels that fits its config.yaml "
                f"({first_line(error)}). "
                f"Give one such as {DEFAULT_WEIGHTS}."
            ) from error

    def _require_same_mels(self, features: dict[str, Any], head: dict[str, Any]) -> None:
        self.require(
            sample_rate=features["sample_rate"], hop=head["hop_length"], fft=head["n_fft"], bins=features["n_mels"]
        )
        self.require(f_min=features.get("f_min"), f_max=features.get("f_max"))
        if any(features.get(name, "slaney") != "slaney" for name in ("mel_scale", "norm")):
            raise UserError(
                f"vocoder_path={self.path}: the vocoder was trained on other mels than this run's, which have Slaney's "
                f"scale and norm. Use one that matches, such as {DEFAULT_WEIGHTS}."
            )
        if "mel_scale" not in features:
            log.warning(
                "vocoder_path=%s: its config names no mel_scale. Unless it was trained on Slaney's up to %g Hz, "
                "the voice will sound wrong.",
                *(self.path, self.mel.f_max),
            )


def _local_files(path: Path) -> tuple[Path, Path]:
    """The config and the weights."""
    folder = path if path.is_dir() else path.parent
    candidates = [path] if path.is_file() and path.suffix != ".yaml" else [folder / name for name in _WEIGHTS]
    weights = next((file for file in candidates if file.is_file()), None)
    if weights is None or not (folder / "config.yaml").is_file():
        raise UserError(f"vocoder_path={path}: Vocos needs config.yaml and {_WEIGHTS[1]} in one folder. Copy both.")
    return folder / "config.yaml", weights


def _download(name: str) -> tuple[Path, Path]:
    require_extra("transformers", f"Fetching {name}", "graftwork_hf")
    from graftwork_hf import find_file

    try:
        base = Base(name, "main")
        config = find_file(base, "config.yaml")
        weights = config and next(filter(None, (find_file(base, file) for file in _WEIGHTS)), None)
    except UserError:
        config = weights = None
    if not config or not weights:
        raise UserError(
            f"vocoder_path={name}: there is no such folder, and the Hugging Face hub cannot be reached or has no such "
            f"Vocos. Check the name, or give a folder with its config.yaml and {_WEIGHTS[1]}."
        )
    return config, weights
