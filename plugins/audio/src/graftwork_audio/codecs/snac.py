"""SNAC, from its makers' package. T frames, K codes in a frame.

Its levels have different frame rates. A frame is one code of the slowest level and the faster levels' codes for the
same time span, depth first: at 24 kHz that is a, b, c, c, b, c, c, which is Orpheus's order.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from graftwork import Assets, Example, UserError, first_line, model_loaded, to_device
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.codecs.base import Codec, CodecRequest, in_fp32, refuse_vocoder
from graftwork_audio.extras import require_extra
from graftwork_audio.vocoders import VocoderOptions

_DEFAULT_SOURCE = "hubertsiuzdak/snac_24khz"
_CONFIG, _WEIGHTS = "config.json", "pytorch_model.bin"


class Snac(Codec):
    """Its weights are copied into the run."""

    def __init__(self, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        require_extra("snac", "this codec", "snac")
        from snac import SNAC

        with torch.random.fork_rng([]):
            model = SNAC(**config)
        model.load_state_dict(weights)
        if model.attn_window_size:
            raise UserError(
                f"this SNAC is for music, and decodes only whole windows of frames. Use one like {_DEFAULT_SOURCE}."
            )
        self.config, self.model, self._device = config, model_loaded(model.eval()), torch.device("cpu")
        strides = model.vq_strides
        slots = sorted((start, level) for level, stride in enumerate(strides) for start in range(0, strides[0], stride))
        self._slots = [[n for n, slot in enumerate(slots) if slot[1] == level] for level in range(len(strides))]
        self.sample_rate, self.hop = model.sampling_rate, int(model.hop_length) * strides[0]
        self.codebooks, self.size = len(slots), model.codebook_size

    @classmethod
    def create(cls, wanted: CodecRequest, source: str | None, examples: Iterable[Example], assets: Assets) -> Self:
        source = source or _DEFAULT_SOURCE
        try:
            folder = source if os.path.isdir(source) else snapshot_download(source, allow_patterns=[_CONFIG, _WEIGHTS])
            config = json.loads(Path(folder, _CONFIG).read_text(encoding="utf-8-sig"))
            return cls(config, load_checkpoint(Path(folder, _WEIGHTS)))
        except UserError:
            raise
        except Exception as error:  # the hub's client raises many different exceptions
            raise UserError(
                f"cannot load the codec {source} ({first_line(error)}). "
                f"Check the connection, or give a folder with its {_CONFIG} and {_WEIGHTS}."
            ) from error

    def store(self, assets: Assets) -> dict[str, Any]:
        assets.save_tensors("snac", self.model.state_dict())
        return self.config

    @classmethod
    def load(cls, assets: Assets, stored: dict[str, Any]) -> Self:
        return cls(stored, assets.load_tensors("snac"))

    def to(self, device: torch.device) -> Self:
        self.model.to(device)
        self._device = device
        return self

    def encode(self, samples: np.ndarray) -> np.ndarray:
        with in_fp32(self._device):
            levels = self.model.encode(
                to_device(torch.from_numpy(samples.astype(np.float32)), self._device)[None, None]
            )
        codes = np.empty((levels[0].shape[1], self.codebooks), np.int64)
        for slots, level in zip(self._slots, levels, strict=True):
            codes[:, slots] = level.view(-1, len(slots)).cpu().numpy()
        return codes

    def decode(self, codes: np.ndarray, options: VocoderOptions | None = None) -> np.ndarray:
        refuse_vocoder(options)
        if not len(codes):
            return np.zeros(0, np.float32)
        levels = [torch.from_numpy(codes[:, slots].astype(np.int64)).reshape(1, -1) for slots in self._slots]
        # Its decoder adds noise, from the global generators.
        accelerators = [] if self._device.type == "cpu" else [self._device]
        with in_fp32(self._device), torch.random.fork_rng(accelerators, device_type=self._device.type):
            torch.manual_seed(0)
            samples: np.ndarray = self.model.decode(to_device(levels, self._device)).flatten().cpu().numpy()
        return samples
