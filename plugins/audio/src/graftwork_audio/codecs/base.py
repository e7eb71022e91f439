"""What a codec implements, and how a run keeps one. T frames, K codebooks."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from graftwork import Assets, Example, UserError, component, first_line
from graftwork_audio.mels import MelSettings
from graftwork_audio.vocoders import VocoderOptions

__all__ = ["Codec", "CodecRequest", "codec_kind", "load_codec", "make_codec", "store_codec", "stored_codec"]


@dataclass(frozen=True)
class CodecRequest:
    """The settings for a new codec. Where a field is `None`, the codec chooses."""

    name: str
    """A codec's name, a hub name or a folder."""
    codebooks: int | None = None
    size: int | None = None
    mel: MelSettings = field(default_factory=MelSettings)


class Codec(ABC):
    """Encodes audio as T frames of K codes, each below `size`, and decodes them. Both are deterministic."""

    sample_rate: int
    hop: int
    """Samples in a frame."""
    codebooks: int
    size: int
    fitted: ClassVar[bool] = False
    """Whether it is fitted on the corpus. If so, a new one cannot decode the codes of another run."""
    kind: str = ""
    """The name under which it is registered. graftwork sets this."""

    @classmethod
    @abstractmethod
    def create(cls, wanted: CodecRequest, source: str | None, examples: Iterable[Example], assets: Assets) -> Self:
        """Fit one on the corpus, or open `source`: a hub name or a folder, or `None` for its usual weights."""

    @abstractmethod
    def store(self, assets: Assets) -> dict[str, Any]:
        """Write what `load` needs into `assets`, and return the JSON values that it will be given."""

    @classmethod
    @abstractmethod
    def load(cls, assets: Assets, stored: dict[str, Any]) -> Self:
        """Load a run's codec from what `store` wrote. This must work after the run has been moved."""

    @abstractmethod
    def encode(self, samples: np.ndarray) -> np.ndarray:
        """Mono at `sample_rate` -> [T, K]. Clips of equal length give equally many frames."""

    def encode_batch(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Encode several clips. By default this calls `encode` on each; override it if batching is faster."""
        return [self.encode(clip) for clip in clips]

    @abstractmethod
    def decode(self, codes: np.ndarray, options: VocoderOptions | None = None) -> np.ndarray:
        """[T, K] -> [T × hop]. `options` chooses the vocoder of a codec that decodes to mels."""

    def to(self, device: torch.device) -> Self:
        """Run on `device` from now on, where that is worth it. Arrays go in and come out as before."""
        return self

    def vectors(self) -> Tensor | None:
        """[K, size, any]: embeddings in which similar codes are close. Models initialise their own from these."""
        return None


def make_codec(wanted: CodecRequest, examples: Iterable[Example], assets: Assets, setting: str = "task.codec") -> Codec:
    """Create the requested codec, or raise a `UserError` that begins with `setting`."""
    name = wanted.name
    try:
        kind = codec_kind(name)
        source = name if _is_source(name) else None
        codec: Codec = component("codec", kind).create(wanted, source, examples, assets)
        codebooks, size = wanted.codebooks or codec.codebooks, wanted.size or codec.size
        if codebooks != codec.codebooks or size != codec.size:
            raise UserError(
                f"it gives {codec.codebooks} codebooks of {codec.size:,} codes, but this run has "
                f"{codebooks} of {size:,}. Name the codec that "
                "made the run's codes; for a new run, leave task.codebooks and task.codebook_size out."
            )
    except UserError as error:
        raise UserError(f"{setting}={name}: {error}") from error
    codec.kind = kind
    return codec


def store_codec(codec: Codec, name: str, assets: Assets) -> None:
    assets.save("codec", {"kind": codec.kind, "name": name, "state": codec.store(assets)})


def stored_codec(assets: Assets) -> str | None:
    """The name of a run's codec as the user gave it, without loading it; `None` if there is none."""
    return str(assets.load("codec")["name"]) if "codec" in assets else None


def load_codec(assets: Assets) -> Codec:
    stored = assets.load("codec")
    codec: Codec = component("codec", stored["kind"]).load(assets, stored["state"])
    codec.kind = stored["kind"]
    return codec


@contextmanager
def in_fp32(device: torch.device) -> Iterator[None]:
    """Run a pretrained codec in fp32, so that its codes do not depend on the run's precision. GPUs still use TF32."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def refuse_vocoder(options: VocoderOptions | None) -> None:
    if options and (options.vocoder_path or options.vocoder != VocoderOptions().vocoder):
        raise UserError("vocoder: this run's codec makes the sound itself. Leave vocoder and vocoder_path out.")


def codec_kind(name: str) -> str:
    """The registered name of the codec that handles `name`, which may be a hub name or a folder."""
    return _model_type(name) if _is_source(name) else name


def _is_source(name: str) -> bool:
    return "/" in name or os.path.isfile(os.path.join(name, "config.json"))


def _model_type(source: str) -> str:
    try:
        if os.path.isdir(source):
            file = Path(source, "config.json")
        else:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(source, "config.json"))
        config = json.loads(file.read_text(encoding="utf-8-sig"))
        return "snac" if "vq_strides" in config else str(config["model_type"])  # SNAC's config has no model_type
    except Exception as error:  # the hub's client raises many different exceptions
        raise UserError(
            f"no config.json with a model_type was found in such a folder, on the hub or in its cache "
            f"({first_line(error)}). Check the spelling and the connection."
        ) from error
