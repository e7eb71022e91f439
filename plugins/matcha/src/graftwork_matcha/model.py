"""Matcha-TTS: its three losses, and synthesis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graftwork import Packing, to_device
from graftwork_matcha.alignment import search_durations
from graftwork_matcha.clips import Clips
from graftwork_matcha.decoder import Decoder
from graftwork_matcha.encoder import Encoder
from graftwork_matcha.refiner import Refiner
from graftwork_matcha.settings import MatchaSettings

_LONGEST_TOKEN = 1000  # frames; an untrained model's guess may overflow


@dataclass
class Batch:
    tokens: Tensor
    """[N tokens]"""
    token_packing: Packing
    mels: Tensor
    """[M frames, bins], normalised"""
    frame_packing: Packing
    speakers: Tensor
    """[B]"""


@dataclass
class Draws:
    """What is random in a step, for the window of each clip that the decoder trains on."""

    windows: Sequence[range]
    time: Tensor
    """[B]"""
    noise: Tensor
    """[frames of all windows, bins]"""


class Encoded(NamedTuple):
    means: Tensor
    """[N tokens, bins]"""
    log_durations: Tensor
    """[N]"""
    states: Tensor
    """[N, W]"""
    voices: Tensor | None
    """[B, V], for the decoder"""


class MatchaModel(nn.Module):
    """With `appends_voices`, a speaker's vector joins the inputs of encoder and decoder, as in the original.

    A model that began with one speaker has no room for that. Speakers that it gains later each get a shift of the
    encoder's states, which starts at zero.
    """

    def __init__(self, settings: MatchaSettings, symbols: int, bins: int, speakers: int, appends_voices: bool) -> None:
        super().__init__()
        voice_width = settings.speaker_width if appends_voices else 0
        self.sigma_min = settings.sigma_min
        self.encoder = Encoder(settings, symbols, bins, voice_width)
        self.decoder = Decoder(settings, bins, voice_width)
        self.voices = nn.Embedding(speakers, voice_width) if appends_voices else None
        self.shifts = nn.Embedding(speakers, settings.encoder_width) if speakers > 1 and not appends_voices else None
        if self.shifts is not None:
            nn.init.zeros_(self.shifts.weight)
        self.refiner = Refiner(settings, bins, voice_width) if settings.refiner_layers else None
        self.usual_steps = 10 if self.refiner is None else 2

    def encode(self, tokens: Tensor, clips: Clips, speakers: Tensor) -> Encoded:
        voices, shifts = (None if table is None else table(speakers) for table in (self.voices, self.shifts))
        means, log_durations, states = self.encoder(tokens, clips, voices, shifts)
        return Encoded(means, log_durations, states, voices)

    def first_guess(self, encoded: Encoded, token_of_frame: Tensor, frames: Clips) -> Tensor:
        """The frames [M, bins] that the flow is told to aim near."""
        means = encoded.means.index_select(0, token_of_frame)
        return means if self.refiner is None else means + self.refiner(encoded.states, token_of_frame, frames)

    def align(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Also each token's frames [N] in the recordings."""
        encoded = self.encode(batch.tokens, Clips(batch.token_packing.lengths, batch.mels.device), batch.speakers)
        return encoded, search_durations(encoded.means, batch.token_packing, batch.mels, batch.frame_packing)

    def losses(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        """Sums: `duration` over tokens, `prior` and `flow` over the windows' frames and bins, `refined` over all."""
        device, mels = batch.mels.device, batch.mels
        encoded, durations = self.align(batch)
        token_of_frame = torch.repeat_interleave(durations, output_size=len(mels))
        sums = {"duration": (encoded.log_durations - durations.log()).square().sum()}

        frames = Clips([len(window) for window in draws.windows], device)
        starts = batch.frame_packing.offsets[:-1] + to_device(torch.tensor([w.start for w in draws.windows]), device)
        kept = frames.spread(starts) + frames.positions
        mels, guess = mels.index_select(0, kept), encoded.means.index_select(0, token_of_frame[kept])
        sums["prior"] = 0.5 * ((mels - guess).square().sum() + mels.numel() * math.log(2 * math.pi))
        if self.refiner is not None:
            refined = self.first_guess(encoded, token_of_frame, Clips(batch.frame_packing.lengths, device))
            sums["refined"] = (refined - batch.mels).abs().sum()
            guess = refined.detach().index_select(0, kept)  # the flow's gradient is mostly noise to it

        # A straight line from noise to speech; the decoder learns its direction.
        direction = mels - (1 - self.sigma_min) * draws.noise
        noisy = draws.noise + frames.spread(draws.time)[:, None] * direction
        velocity = self.decoder(noisy, guess, frames, draws.time, encoded.voices)
        return sums | {"flow": (velocity - direction).square().sum()}

    def flow(self, noise: Tensor, means: Tensor, clips: Clips, voices: Tensor | None, steps: int) -> Tensor:
        """Equal Euler steps from `noise` [M, bins] to normalised mels."""
        mels = noise
        for step in range(steps):
            time = torch.full_like(clips.lengths, step, dtype=torch.float32) / steps
            mels = mels + self.decoder(mels, means, clips, time, voices) / steps
        return mels


def to_durations(log_durations: Tensor, length_scale: float | Tensor) -> Tensor:
    return log_durations.exp().ceil().clamp(max=_LONGEST_TOKEN) * length_scale
