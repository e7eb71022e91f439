"""A codec that needs no download: residual k-means over mel frames, decoded through a vocoder."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from graftwork import Assets, Example, UserError, track
from graftwork_audio.codecs.base import Codec, CodecRequest
from graftwork_audio.mels import Mel
from graftwork_audio.vocoders import VocoderOptions, load_vocoder
from graftwork_audio.waves import in_parallel, load_audio

_DEFAULT_CODEBOOKS, _DEFAULT_SIZE = 4, 256
_FRAMES_PER_CODE, _MAX_FRAMES = 256, 1_000_000
_ROUNDS = 16
_DISTANCES_PER_CHUNK = 2**20


class KMeans(Codec):
    """Each codebook quantises the residual of the ones before it, so a frame is the sum of its K centres."""

    fitted = True

    def __init__(self, mel: Mel, centres: Tensor, spread: Tensor | None = None) -> None:
        self.mel, self.centres = mel, centres  # [K, size, any]
        self.spread = spread  # [any]: each feature's average standard deviation within a clip
        self.sample_rate, self.hop = mel.sample_rate, mel.hop
        self.codebooks, self.size, _ = centres.shape

    @classmethod
    def create(cls, wanted: CodecRequest, source: str | None, examples: Iterable[Example], assets: Assets) -> Self:
        clips = [(e.values["audio"], e.values["seconds"]) for e in examples if "audio" in e.values]
        if not clips:
            raise UserError("this codec is fitted on audio, and there is none. Name the codec that made the codes.")
        mel, size = Mel.fit(assets, wanted.mel, examples), wanted.size or _DEFAULT_SIZE
        generator = torch.Generator().manual_seed(0)
        # Take clips in random order until there are enough frames.
        order = [clips[index] for index in torch.randperm(len(clips), generator=generator).tolist()]
        needed = min(_FRAMES_PER_CODE * max(size, _DEFAULT_SIZE), _MAX_FRAMES) * mel.hop / mel.sample_rate
        count = 1 + sum(total < needed for total in itertools.accumulate(seconds for _, seconds in order))
        paths = [path for path, _ in order[:count]]
        analysed = list(in_parallel(lambda path: cls.analyse(mel, load_audio(path, mel.sample_rate)), paths))
        residual = torch.cat(analysed)
        if len(residual) < 2:
            raise UserError(f"the clips are too short for frames of {mel.hop} samples. Lower task.mel.hop.")
        books = []
        for _ in track(range(total := wanted.codebooks or _DEFAULT_CODEBOOKS), "Fitting codebooks", total):
            books.append(_cluster(residual, size, generator))
            residual = residual - books[-1][_nearest(residual, books[-1])]
        spread = torch.stack([frames.std(0, correction=0) for frames in analysed if len(frames)]).mean(0)
        return cls(mel, torch.stack(books), spread)

    def store(self, assets: Assets) -> dict[str, Any]:
        self.mel.store(assets)
        assert self.spread is not None
        assets.save_tensors("centres", {"centres": self.centres, "spread": self.spread})
        return {}

    @classmethod
    def load(cls, assets: Assets, stored: dict[str, Any]) -> Self:
        return cls(Mel.load(assets), **assets.load_tensors("centres"))

    def encode(self, samples: np.ndarray) -> np.ndarray:
        residual, codes = self.analyse(self.mel, samples), []
        for book in self.centres:
            codes.append(_nearest(residual, book))
            residual = residual - book[codes[-1]]
        return torch.stack(codes, 1).numpy()

    def decode(self, codes: np.ndarray, options: VocoderOptions | None = None) -> np.ndarray:
        frames = self.centres[torch.arange(self.codebooks), torch.from_numpy(codes.astype(np.int64))].sum(1)
        return self.synthesise(frames, options).numpy()

    @staticmethod
    def analyse(mel: Mel, samples: np.ndarray) -> Tensor:
        """[T, any]: the frames that are quantised."""
        return torch.from_numpy(mel.normalise(mel(samples)))

    def synthesise(self, frames: Tensor, options: VocoderOptions | None) -> Tensor:
        return load_vocoder(self.mel, options)(self.mel.denormalise(frames))

    def vectors(self) -> Tensor:
        return self.centres


def _nearest(frames: Tensor, centres: Tensor) -> Tensor:
    lengths = centres.square().sum(1)
    with torch.autocast("cpu", enabled=False):
        parts = frames.split(math.ceil(_DISTANCES_PER_CHUNK / len(centres)))
        return torch.cat([torch.from_numpy(lengths.addmm(p, centres.T, alpha=-2).numpy().argmin(1)) for p in parts])


def _cluster(frames: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Lloyd's algorithm. The centre of an empty cluster is moved to a random frame."""
    centres = frames[torch.randperm(max(len(frames), size), generator=generator)[:size] % len(frames)]
    for _ in range(_ROUNDS):
        nearest = _nearest(frames, centres)
        counts = torch.bincount(nearest, minlength=size)[:, None]
        means = torch.zeros_like(centres).index_add_(0, nearest, frames) / counts.clamp(min=1)
        centres = torch.where(counts > 0, means, frames[torch.randint(len(frames), (size,), generator=generator)])
    return centres
