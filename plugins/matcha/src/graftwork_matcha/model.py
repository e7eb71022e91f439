"""Matcha-TTS: its three losses, and synthesis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graftwork import Packing, to_device
from graftwork_matcha.alignment import search_durations
from graftwork_matcha.clips import Clips
from graftwork_matcha.decoder import Decoder
from graftwork_matcha.encoder import Encoder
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

    def encode(self, tokens: Tensor, clips: Clips, speakers: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tokens' means [N, bins] and log-durations [N], and the voices [B, V] for the decoder."""
        voices, shifts = (None if table is None else table(speakers) for table in (self.voices, self.shifts))
        means, log_durations = self.encoder(tokens, clips, voices, shifts)
        return means, log_durations, voices

    def losses(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        """Sums: `duration` over tokens, `prior` and `flow` over the windows' frames and bins."""
        device, mels = batch.mels.device, batch.mels
        tokens = Clips(batch.token_packing.lengths, device)
        means, log_durations, voices = self.encode(batch.tokens, tokens, batch.speakers)
        durations = search_durations(means, batch.token_packing, mels, batch.frame_packing)
        token_of_frame = torch.repeat_interleave(durations, output_size=len(mels))

        frames = Clips([len(window) for window in draws.windows], device)
        starts = batch.frame_packing.offsets[:-1] + to_device(torch.tensor([w.start for w in draws.windows]), device)
        kept = frames.spread(starts) + frames.positions
        mels, means = mels.index_select(0, kept), means.index_select(0, token_of_frame[kept])

        # A straight line from noise to speech; the decoder learns its direction.
        direction = mels - (1 - self.sigma_min) * draws.noise
        noisy = draws.noise + frames.spread(draws.time)[:, None] * direction
        velocity = self.decoder(noisy, means, frames, draws.time, voices)
        return {
            "duration": (log_durations - durations.log()).square().sum(),
            "prior": 0.5 * ((mels - means).square().sum() + mels.numel() * math.log(2 * math.pi)),
            "flow": (velocity - direction).square().sum(),
        }

    def flow(self, noise: Tensor, means: Tensor, clips: Clips, voices: Tensor | None, steps: int) -> Tensor:
        """Equal Euler steps from `noise` [M, bins] to normalised mels."""
        mels = noise
        for step in range(steps):
            time = torch.full_like(clips.lengths, step, dtype=torch.float32) / steps
            mels = mels + self.decoder(mels, means, clips, time, voices) / steps
        return mels


def to_durations(log_durations: Tensor, length_scale: float | Tensor) -> Tensor:
    return log_durations.exp().ceil().clamp(max=_LONGEST_TOKEN) * length_scale
