"""Pretrained codecs from transformers."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import soxr
import torch
from torch import Tensor

from graftwork import Assets, Base, Example, UserError, first_line, model_loaded, to_device
from graftwork_audio.codecs.base import Codec, CodecRequest, in_fp32, refuse_vocoder
from graftwork_audio.extras import require_extra
from graftwork_audio.vocoders import VocoderOptions

_FOLDER = "codec"
_DEFAULT_CODEBOOKS = 8
_SECONDS_PER_BATCH = 60


class Neural(Codec):
    """A run stores only the revision of a codec from the hub, but a copy of a codec from a folder."""

    default_source: ClassVar[str]
    """The hub checkpoint that is used if the user gives only the codec's name."""
    rate_key: ClassVar[str] = "sampling_rate"

    def __init__(self, source: str, revision: str | None, codebooks: int | None) -> None:
        require_extra("transformers", "this codec", "graftwork_hf", "transformers")
        from transformers import AutoModel

        from graftwork_hf import load_model, pin_revision

        try:
            if revision is None and not os.path.isdir(source):
                revision = pin_revision(source)
            self.model = model_loaded(load_model(AutoModel, Base(source, revision)))
        except UserError as error:
            raise UserError(f"cannot load the codec {source}: {error.cause}") from error
        self.source, self.revision = source, revision
        self.sample_rate = getattr(self.model.config, self.rate_key)
        self.hop, self.size, available = self._shape(self.model.config)
        self.codebooks = min(codebooks or _DEFAULT_CODEBOOKS, available)

    @classmethod
    def create(cls, wanted: CodecRequest, source: str | None, examples: Iterable[Example], assets: Assets) -> Self:
        return cls(source or cls.default_source, None, wanted.codebooks)

    def store(self, assets: Assets) -> dict[str, Any]:
        from graftwork_hf import quiet

        if self.revision is None:
            with quiet():
                self.model.save_pretrained(assets.folder / _FOLDER)
        return {"hub": self.revision and self.source, "revision": self.revision, "codebooks": self.codebooks}

    @classmethod
    def load(cls, assets: Assets, stored: dict[str, Any]) -> Self:
        return cls(stored["hub"] or str(assets.folder / _FOLDER), stored["revision"], stored["codebooks"])

    def to(self, device: torch.device) -> Self:
        self.model.to(device)
        return self

    def encode(self, samples: np.ndarray) -> np.ndarray:
        return self._encode_together([samples])[0]

    def encode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self.model.device.type == "cpu":  # batching is no faster there, and takes memory
            return super().encode_batch(clips)
        codes: dict[int, np.ndarray] = {}
        for batch in self._batches([math.ceil(len(clip) / self.hop) for clip in clips]):
            codes.update(zip(batch, self._encode_together([clips[index] for index in batch]), strict=True))
        return [codes[index] for index in range(len(clips))]

    def _batches(self, frames: list[int]) -> Iterator[list[int]]:
        """Padding would change the codes of a codec that looks ahead, so its batches have clips of one length."""
        is_causal = getattr(self.model.config, "use_causal_conv", False)
        remaining = sorted(range(len(frames)), key=lambda index: -frames[index])
        while remaining:
            longest = frames[remaining[0]]
            batch_size = max(1, _SECONDS_PER_BATCH * self.sample_rate // (max(1, longest) * self.hop))
            batch = [index for index in remaining[:batch_size] if is_causal or frames[index] == longest]
            remaining = remaining[len(batch) :]
            yield batch

    def _encode_together(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Pad to whole frames. Otherwise some codecs round up, and others drop the end.
        frames = [math.ceil(len(clip) / self.hop) for clip in clips]
        padded = np.stack([np.pad(clip, (0, max(frames) * self.hop - len(clip))) for clip in clips], dtype=np.float32)
        with in_fp32(self.model.device):
            codes = self._encode(to_device(torch.from_numpy(padded), self.model.device)).cpu().numpy()
        return [own[: self.codebooks, :count].T for own, count in zip(codes, frames, strict=True)]

    def decode(self, codes: np.ndarray, options: VocoderOptions | None = None) -> np.ndarray:
        refuse_vocoder(options)
        if not len(codes):  # a model may stop at once, and a convolution fails on zero frames
            return np.zeros(0, np.float32)
        with in_fp32(self.model.device):
            frames = to_device(torch.from_numpy(codes.astype(np.int64).T.copy()), self.model.device)
            samples = self._decode(frames[None]).flatten().cpu().numpy()
        length = len(codes) * self.hop
        return np.pad(samples[:length], (0, max(0, length - len(samples))))

    @abstractmethod
    def _shape(self, config: Any) -> tuple[int, int, int]:
        """The hop, the codebook size, and the most codebooks that it offers."""

    @abstractmethod
    def _encode(self, samples: Tensor) -> Any:
        """[B, samples] -> [B, at least K, T]"""

    def _decode(self, codes: Tensor) -> Any:
        return self.model.decode(audio_codes=codes).audio_values


class Encodec(Neural):
    default_source = "facebook/encodec_24khz"

    def _shape(self, config: Any) -> tuple[int, int, int]:
        if config.normalize or config.chunk_length_s or config.audio_channels != 1:
            raise UserError(
                f"its codes alone do not hold the sound, or it is not mono. Use one like {self.default_source}."
            )
        count = self.model.quantizer.get_num_quantizers_for_bandwidth(max(config.target_bandwidths))
        return math.prod(config.upsampling_ratios), config.codebook_size, min(count, len(self.model.quantizer.layers))

    def _encode(self, samples: Tensor) -> Any:
        count = self.model.quantizer.get_num_quantizers_for_bandwidth
        bandwidth = min(rate for rate in self.model.config.target_bandwidths if count(rate) >= self.codebooks)
        return self.model.encode(samples[:, None], bandwidth=bandwidth).audio_codes[0]

    def _decode(self, codes: Tensor) -> Any:
        return self.model.decode(codes[None], [None]).audio_values


class Mimi(Neural):
    default_source = "kyutai/mimi"

    def _shape(self, config: Any) -> tuple[int, int, int]:
        return round(config.sampling_rate / config.frame_rate), config.codebook_size, config.num_quantizers

    def _encode(self, samples: Tensor) -> Any:
        count = max(self.codebooks, self.model.config.num_semantic_quantizers)
        return self.model.encode(samples[:, None], num_quantizers=count).audio_codes


class Dac(Neural):
    default_source = "descript/dac_16khz"

    def _shape(self, config: Any) -> tuple[int, int, int]:
        return math.prod(config.downsampling_ratios), config.codebook_size, config.n_codebooks

    def _encode(self, samples: Tensor) -> Any:
        return self.model.encode(samples[:, None], n_quantizers=self.codebooks).audio_codes


class Xcodec2(Neural):
    """Only encoding needs torchaudio."""

    default_source = "HKUSTAudio/xcodec2-hf"

    def _shape(self, config: Any) -> tuple[int, int, int]:
        return math.prod(config.downsampling_ratios), math.prod(config.quantization_levels), 1

    def _encode(self, samples: Tensor) -> Any:
        # The extractor adds a sample before it rounds up to whole frames.
        inputs = to_device(self._features(list(samples[:, :-1].cpu().numpy())), samples.device)
        return self.model.encode(inputs["input_values"], inputs["input_features"]).audio_codes

    def _features(self, samples: list[np.ndarray]) -> Any:
        try:
            from transformers import Xcodec2FeatureExtractor

            extract = Xcodec2FeatureExtractor(sampling_rate=self.sample_rate, hop_length=self.hop)
        except (ImportError, OSError, RuntimeError) as error:
            require_extra("xcodec2", "encoding with xcodec2", "torchaudio")
            raise UserError(
                f"xcodec2 needs torchaudio, which is installed but fails ({first_line(error)}). "
                "Install the release that was built for this torch."
            ) from error
        return extract(samples, sampling_rate=self.sample_rate, return_tensors="pt")


class NeuCodec(Neural):
    """It encodes audio at 16 kHz, and decodes to 24 kHz."""

    default_source = "neuphonic/neucodec"
    rate_key = "output_sampling_rate"

    def _shape(self, config: Any) -> tuple[int, int, int]:
        return config.hop_length, math.prod(config.quantization_levels), 1

    def _encode(self, samples: Tensor) -> Any:
        # The features are w2v-BERT's. NeuCodec's own extractor computes the same ones, but needs torchaudio.
        from transformers import SeamlessM4TFeatureExtractor

        rate, hop = self.model.config.input_sampling_rate, self.model.config.encoder_hop_length
        resampled = [np.pad(soxr.resample(clip, self.sample_rate, rate), (0, hop)) for clip in samples.cpu().numpy()]
        features = SeamlessM4TFeatureExtractor(sampling_rate=rate)(resampled, sampling_rate=rate, return_tensors="pt")
        inputs = to_device([torch.from_numpy(np.stack(resampled))[:, None], features["input_features"]], samples.device)
        return self.model.encode(*inputs).audio_codes
