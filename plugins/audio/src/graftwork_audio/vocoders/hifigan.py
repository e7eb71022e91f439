"""HiFi-GAN, from an original generator checkpoint or a transformers folder."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from graftwork import UserError, first_line
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.extras import require_extra
from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import ModuleVocoder

_V1_SHAPE = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
"""The original V1, where it differs from transformers' defaults."""
_SHARED_KEYS = ("sampling_rate", "resblock_kernel_sizes", "resblock_dilation_sizes", *_V1_SHAPE)
_WEIGHT_NORM = [("weight_v", "weight_g"), ("parametrizations.weight.original1", "parametrizations.weight.original0")]
"""The names that torch's older and newer weight_norm give a direction and its length."""


class HifiGan(ModuleVocoder):
    """Mel settings that are missing from its config.json default to those of the original release."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        if path is None:
            raise UserError("vocoder=hifigan needs weights. Add vocoder_path=PATH: a generator checkpoint or a folder.")
        super().__init__(mel, path)
        require_extra("transformers", "vocoder=hifigan", "transformers")
        from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

        try:
            settings = _read_config(path)
            if path.is_dir():
                config, weights = SpeechT5HifiGanConfig.from_dict(settings), _folder_weights(path, settings)
            else:
                weights = _original_weights(path)
                channels, bins, _ = weights["conv_pre.weight"].shape
                shape = {"sampling_rate": 22050, **_V1_SHAPE} | {
                    key: settings[key] for key in _SHARED_KEYS if key in settings
                }
                config = SpeechT5HifiGanConfig(
                    **shape, model_in_dim=bins, upsample_initial_channel=channels, normalize_before=False
                )
            self.require(
                sample_rate=config.sampling_rate,
                hop=math.prod(config.upsample_rates),
                bins=config.model_in_dim,
                fft=settings.get("win_size", settings.get("n_fft", 1024)),
                f_min=settings.get("fmin", 0),
                f_max=settings.get("fmax", 8000) or config.sampling_rate / 2,
            )
            self.require(fft=settings.get("n_fft", mel.fft))  # a window may be shorter than its FFT, unlike ours
            self.network = SpeechT5HifiGan(config).eval()  # it also takes a mel without a batch axis
            self.network.load_state_dict({"mean": self.network.mean, "scale": self.network.scale} | weights)
        except (AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"vocoder_path={path}: this is not a HiFi-GAN generator that fits its config ({first_line(error)}). "
                "Give the generator's checkpoint, with its config.json beside it."
            ) from error


def _read_config(path: Path) -> dict[str, Any]:
    file = (path if path.is_dir() else path.parent) / "config.json"
    return dict(json.loads(file.read_text(encoding="utf-8-sig"))) if path.is_dir() or file.exists() else {}


def _folder_weights(folder: Path, settings: dict[str, Any]) -> dict[str, Tensor]:
    if "model_in_dim" not in settings:
        raise UserError(f"vocoder_path={folder}: this is not a transformers folder. Name the generator's file in it.")
    if settings.get("normalize_before", True):
        raise UserError(
            f"vocoder_path={folder}: the vocoder was trained on SpeechT5's mels (normalize_before), which have "
            "another scale than this run's. Use one made from an original HiFi-GAN, or vocoder=griffin-lim."
        )
    file, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
    if not file.exists() and not pickled.exists():
        raise UserError(f"vocoder_path={folder}: it holds no {file.name} and no {pickled.name}. Copy one there.")
    try:
        return _fold_weight_norm(safetensors.torch.load_file(file) if file.exists() else load_checkpoint(pickled))
    except safetensors.SafetensorError as error:
        raise UserError(f"{file}: the file is damaged. Copy it again.") from error


def _original_weights(path: Path) -> dict[str, Tensor]:
    content = load_checkpoint(path)
    original = content.get("generator", content)
    if any(".convs." in key for key in original):
        raise UserError(f"vocoder_path={path}: its residual blocks are of type 2, as in V3. Use a V1 or V2 generator.")
    return {key.replace("ups.", "upsampler."): tensor for key, tensor in _fold_weight_norm(original).items()}


def _fold_weight_norm(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weight normalisation stores a direction and a length per row. Multiply each such pair into a plain weight."""
    weights = dict(stored)
    for direction_name, length_name in _WEIGHT_NORM:
        for layer in [key.removesuffix(direction_name) for key in stored if key.endswith(direction_name)]:
            direction, length = weights.pop(layer + direction_name), weights.pop(layer + length_name)
            weights[f"{layer}weight"] = length * direction / direction.norm(dim=(1, 2), keepdim=True)
    return weights
