"""HiFi-GAN, from an original generator checkpoint or a transformers folder."""

from __future__ import annotations

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graftwork import UserError, first_line
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import Vocoder

_SHAPE = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
"""The original V1, where it differs from transformers' defaults."""
_SHARED_KEYS = ("sampling_rate", "resblock_kernel_sizes", "resblock_dilation_sizes", *_SHAPE)
_WEIGHT_NORM = [("weight_v", "weight_g"), ("parametrizations.weight.original1", "parametrizations.weight.original0")]
"""The names that torch's older and newer weight_norm give a direction and its length."""


class HifiGan(Vocoder):
    """What its config.json does not say about mels is taken to be as in the original release."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        if path is None:
            raise UserError("vocoder=hifigan needs weights. Add vocoder_path=PATH: a generator checkpoint or a folder.")
        super().__init__(mel, path)
        try:
            from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig
        except ImportError as error:
            raise UserError(
                'vocoder=hifigan needs transformers. Run `graftwork install "audio[transformers]"`.'
            ) from error

        try:
            stated = _read_config(path)
            if path.is_dir():
                config, weights = SpeechT5HifiGanConfig.from_dict(stated), _folder_weights(path, stated)
            else:
                weights = _original_weights(path)
                channels, bins, _ = weights["conv_pre.weight"].shape
                shape = {"sampling_rate": 22050, **_SHAPE} | {key: stated[key] for key in _SHARED_KEYS if key in stated}
                config = SpeechT5HifiGanConfig(
                    **shape, model_in_dim=bins, upsample_initial_channel=channels, normalize_before=False
                )
            self.require(
                sample_rate=config.sampling_rate,
                hop=math.prod(config.upsample_rates),
                bins=config.model_in_dim,
                fft=stated.get("win_size", stated.get("n_fft", 1024)),
                f_min=stated.get("fmin", 0),
                f_max=stated.get("fmax", 8000) or config.sampling_rate / 2,
            )
            self.require(fft=stated.get("n_fft", mel.fft))  # a window may be shorter than its FFT, unlike ours
            self.generator = SpeechT5HifiGan(config).eval()
            self.generator.load_state_dict({"mean": self.generator.mean, "scale": self.generator.scale} | weights)
        except (AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"vocoder_path={path}: this is not a HiFi-GAN generator that fits its config ({first_line(error)}). "
                "Give the generator's checkpoint, with its config.json beside it."
            ) from error

    @torch.no_grad()
    def __call__(self, mel: Tensor) -> Tensor:
        if not len(mel):
            return mel.new_zeros(0, dtype=torch.float32)
        with torch.autocast(mel.device.type, enabled=False):  # 16 bits add audible noise
            samples: Tensor = self.generator.to(mel.device)(mel.float()[None])[0]
        return samples

    def exportable(self) -> nn.Module:
        return copy.deepcopy(self.generator).cpu()  # it takes a mel without a batch axis too


def _read_config(path: Path) -> dict[str, Any]:
    file = (path if path.is_dir() else path.parent) / "config.json"
    return dict(json.loads(file.read_text(encoding="utf-8-sig"))) if path.is_dir() or file.exists() else {}


def _folder_weights(folder: Path, stated: dict[str, Any]) -> dict[str, Tensor]:
    import safetensors.torch

    if "model_in_dim" not in stated:
        raise UserError(f"vocoder_path={folder}: this is not a transformers folder. Name the generator's file in it.")
    if stated.get("normalize_before", True):
        raise UserError(
            f"vocoder_path={folder}: the vocoder was trained on SpeechT5's mels (normalize_before), which have "
            "another scale than this run's. Use one made from an original HiFi-GAN, or vocoder=griffin-lim."
        )
    if not (file := folder / "model.safetensors").exists():
        if not (pickled := folder / "pytorch_model.bin").exists():
            raise UserError(f"vocoder_path={folder}: it holds no {file.name} and no {pickled.name}. Copy one there.")
        return _folded(load_checkpoint(pickled))
    try:
        return _folded(safetensors.torch.load_file(file))
    except safetensors.SafetensorError as error:
        raise UserError(f"{file}: the file is damaged. Copy it again.") from error


def _original_weights(path: Path) -> dict[str, Tensor]:
    content = load_checkpoint(path)
    original = content.get("generator", content)
    if any(".convs." in key for key in original):
        raise UserError(f"vocoder_path={path}: its residual blocks are of type 2, as in V3. Use a V1 or V2 generator.")
    return {key.replace("ups.", "upsampler."): tensor for key, tensor in _folded(original).items()}


def _folded(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weight normalisation keeps a direction, and a length per row. Make one weight of each such pair."""
    weights = dict(stored)
    for direction_name, length_name in _WEIGHT_NORM:
        for layer in [key.removesuffix(direction_name) for key in stored if key.endswith(direction_name)]:
            direction, length = weights.pop(layer + direction_name), weights.pop(layer + length_name)
            weights[f"{layer}weight"] = length * direction / direction.norm(dim=(1, 2), keepdim=True)
    return weights
