"""Matcha-TTS: its losses, and synthesis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, to_device
from graftwork_audio.mels import Mel
from graftwork_matcha.alignment import formants, search_durations
from graftwork_matcha.clips import Clips
from graftwork_matcha.contrast import Contrast
from graftwork_matcha.decoder import Decoder
from graftwork_matcha.encoder import Encoder
from graftwork_matcha.prosody import LOG_F0_CENTRE, Harmonics, to_pitch
from graftwork_matcha.refiner import Refiner
from graftwork_matcha.settings import MatchaSettings

TEACHER = -1
"""The teacher's speaker index. Its embedding is kept outside the speakers' table, because that table may grow."""
_EVEN_PACE_PULL = 10.0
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
    """[B]; `TEACHER` for the teacher's clips"""
    pitch: Tensor | None = None
    """[M frames, 2]: F0 in Hz, and voicing"""


@dataclass
class Draws:
    """A step's random values: the window of each clip that the decoder trains on, its flow time and its noise."""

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
    """With `appends_voices`, the speaker embedding joins the inputs of encoder and decoder, as in the original.

    A model that began with one speaker has no room for that. Speakers that it gains later each get a shift of the
    encoder's states, which starts at zero.
    """

    def __init__(
        self,
        settings: MatchaSettings,
        symbols: int,
        mel: Mel,
        speakers: int,
        appends_voices: bool,
        has_teacher: bool = False,
    ) -> None:
        super().__init__()
        voice_width = settings.speaker_width if appends_voices else 0
        self.sigma_min = settings.sigma_min
        self.encoder = Encoder(settings, symbols, mel.bins, voice_width)
        self.decoder = Decoder(settings, mel.bins, voice_width)
        self.voices = nn.Embedding(max(1, speakers), voice_width) if appends_voices else None
        self.shifts = None
        if not appends_voices and (speakers > 1 or has_teacher):
            self.shifts = nn.Embedding(max(1, speakers), settings.encoder_width)
            nn.init.zeros_(self.shifts.weight)
        self.teacher = nn.Embedding(1, voice_width or settings.encoder_width) if has_teacher else None
        if self.teacher is not None and not appends_voices:
            nn.init.zeros_(self.teacher.weight)

        states, width, layers = settings.encoder_width + voice_width, settings.refiner_width, settings.refiner_layers
        self.refiner = self.prosody = self.harmonics = self.contrast = None
        if settings.pitch:
            # For each bin, the refiner gives the envelope and how deep the harmonics ripple.
            self.refiner = Refiner(states, width, 2 * mel.bins, layers, settings.dropout, known=2)
            self.prosody = Refiner(states, settings.duration_width, 2, 2, settings.dropout)
            self.harmonics = Harmonics(mel)
            self.contrast = Contrast(mel.bins)
            # With equal means, the first alignments are evenly paced. Random means can get stuck in a wrong alignment.
            nn.init.zeros_(self.encoder.mean.weight)
        elif layers:
            self.refiner = Refiner(states, width, mel.bins, layers, settings.dropout)
        self.default_steps = 10 if self.refiner is None else 2

    def encode(self, tokens: Tensor, clips: Clips, speakers: Tensor) -> Encoded:
        voices = self.speaker_embeddings(self.voices, speakers)
        shifts = self.speaker_embeddings(self.shifts, speakers)
        means, log_durations, states = self.encoder(tokens, clips, voices, shifts)
        return Encoded(means, log_durations, states, voices)

    def speaker_embeddings(self, table: nn.Embedding | None, speakers: Tensor) -> Tensor | None:
        """[B] -> [B, V]"""
        if table is None:
            return None
        embeddings: Tensor = table(speakers.clamp(min=0))
        if self.teacher is None:
            return embeddings
        return torch.where(speakers[:, None] == TEACHER, self.teacher(torch.zeros_like(speakers)), embeddings)

    def pitch(self, encoded: Encoded, token_of_frame: Tensor, frames: Clips, semitones: float = 0.0) -> Tensor | None:
        """The predicted F0 in Hz and voicing [M, 2], if the model has explicit pitch."""
        if self.prosody is None:
            return None
        return to_pitch(self.prosody(encoded.states, token_of_frame, frames), semitones)

    def first_guess(self, encoded: Encoded, token_of_frame: Tensor, frames: Clips, pitch: Tensor | None) -> Tensor:
        """The frames [M, bins] on which the flow decoder is conditioned."""
        means = encoded.means.index_select(0, token_of_frame)
        if self.refiner is None:
            return means
        if self.harmonics is None or pitch is None:
            return means + self.refiner(encoded.states, token_of_frame, frames)
        hertz, voicing = pitch.unbind(1)
        refined = self.refiner(encoded.states, token_of_frame, frames, hertz.log() - LOG_F0_CENTRE, voicing)
        envelope, depth = refined.chunk(2, 1)
        return means + envelope + (voicing[:, None] + depth) * self.harmonics(hertz)

    def align(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Encode the texts, and find each token's duration [N] in the recordings."""
        encoded = self.encode(batch.tokens, Clips(batch.token_packing.lengths, batch.mels.device), batch.speakers)
        means, mels, pull = encoded.means, batch.mels, 0.0
        if self.prosody is not None:
            means, mels, pull = formants(means), formants(mels), _EVEN_PACE_PULL
        return encoded, search_durations(means, batch.token_packing, mels, batch.frame_packing, pull)

    def losses(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        """Sums: `duration` over tokens, `flow` over the windows' frames and bins, and the rest over whole clips.

        Without explicit pitch, `prior` is over the windows too, as in the original.
        """
        device, mels = batch.mels.device, batch.mels
        encoded, durations = self.align(batch)
        token_of_frame = torch.repeat_interleave(durations, output_size=len(mels))
        sums = {"duration": (encoded.log_durations - durations.log()).square().sum()}

        frames = Clips([len(window) for window in draws.windows], device)
        starts = batch.frame_packing.offsets[:-1] + to_device(torch.tensor([w.start for w in draws.windows]), device)
        kept = frames.spread(starts) + frames.positions
        mels, guess = mels.index_select(0, kept), encoded.means.index_select(0, token_of_frame[kept])
        errors = mels - guess if self.prosody is None else batch.mels - encoded.means.index_select(0, token_of_frame)
        sums["prior"] = 0.5 * (errors.square().sum() + errors.numel() * math.log(2 * math.pi))
        whole = Clips(batch.frame_packing.lengths, device)
        if self.prosody is not None and batch.pitch is not None:
            log_f0, logits = self.prosody(encoded.states, token_of_frame, whole).unbind(1)
            sums["pitch"] = (log_f0 + LOG_F0_CENTRE - batch.pitch[:, 0].log()).abs().sum()
            sums["voicing"] = F.binary_cross_entropy_with_logits(logits, batch.pitch[:, 1], reduction="sum")
        if self.refiner is not None:
            refined = self.first_guess(encoded, token_of_frame, whole, batch.pitch)
            sums["refined"] = (refined - batch.mels).abs().sum()
            if self.contrast is not None:
                sums["contrast"] = self.contrast.loss(refined, batch.mels, whole)
            guess = refined.detach().index_select(0, kept)  # the flow's gradient would be mostly noise for the refiner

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
        return mels if self.contrast is None else self.contrast(mels, clips)


def to_durations(log_durations: Tensor, length_scale: float | Tensor) -> Tensor:
    return log_durations.exp().ceil().clamp(max=_LONGEST_TOKEN) * length_scale
