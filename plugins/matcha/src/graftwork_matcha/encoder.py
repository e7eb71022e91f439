"""The text encoder: from tokens to each one's mean frame and log-duration. Rows are tokens; see `clips`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graftwork_matcha.clips import Clips
from graftwork_matcha.settings import MatchaSettings


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-4)


class Prenet(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Linear(5 * width, width) for _ in range(3))
        self.norms = nn.ModuleList(_norm(width) for _ in range(3))
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(width, width)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, embedded: Tensor, clips: Clips) -> Tensor:
        states = embedded
        for conv, norm in zip(self.convs, self.norms, strict=True):
            states = self.drop(norm(conv(clips.windows(states, 5))).relu())
        return embedded + self.out(states)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.attention_dropout = heads, dropout
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.expand, self.contract = nn.Linear(3 * width, inner), nn.Linear(3 * inner, width)
        self.attention_norm, self.feed_forward_norm = _norm(width), _norm(width)
        self.drop = nn.Dropout(dropout)
        for layer in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(layer.weight)

    def forward(self, states: Tensor, clips: Clips, cos: Tensor, sin: Tensor) -> Tensor:
        shape = (-1, self.heads, states.shape[1] // self.heads)
        query, key, value = (layer(states).view(shape) for layer in (self.query, self.key, self.value))
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        attended = clips.attend(query, key, value, self.attention_dropout * self.training)
        states = self.attention_norm(states + self.drop(self.out(attended)))
        inner = self.drop(self.expand(clips.windows(states)).relu())
        return self.feed_forward_norm(states + self.drop(self.contract(clips.windows(inner))))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the first 2P features of [N, heads, D], pairing feature i with i + P. cos and sin are [N, 1, P]."""
    pairs = cos.shape[2]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(heads.dtype)


class DurationPredictor(nn.Module):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Linear(3 * width, inner), nn.Linear(3 * inner, inner)])
        self.norms = nn.ModuleList([_norm(inner), _norm(inner)])
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(inner, 1)

    def forward(self, states: Tensor, clips: Clips) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            states = self.drop(norm(conv(clips.windows(states)).relu()))
        return self.out(states)[:, 0]


class Encoder(nn.Module):
    def __init__(self, settings: MatchaSettings, symbols: int, bins: int, voice_width: int) -> None:
        super().__init__()
        width, dropout = settings.encoder_width + voice_width, settings.dropout
        self.embedding = nn.Embedding(symbols, settings.encoder_width)
        nn.init.normal_(self.embedding.weight, std=settings.encoder_width**-0.5)
        self.scale = settings.encoder_width**0.5
        self.rotated_pairs = width // settings.encoder_heads // 4  # half of each head
        self.prenet = Prenet(settings.encoder_width, min(5 * dropout, 0.5))
        self.layers = nn.ModuleList(
            EncoderLayer(width, settings.encoder_feed_forward, settings.encoder_heads, dropout)
            for _ in range(settings.encoder_layers)
        )
        self.mean = nn.Linear(width, bins)
        self.duration = DurationPredictor(width, settings.duration_width, dropout)

    def forward(
        self, tokens: Tensor, clips: Clips, voices: Tensor | None, shift: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """tokens [N] -> means [N, bins], log-durations [N], states [N, W]

        The speaker embeddings `voices` [B, V] are concatenated to the states, and `shift` [B, W] is added to them.
        """
        states = self.prenet(self.embedding(tokens) * self.scale, clips)
        if voices is not None:
            states = torch.cat([states, clips.spread(voices)], 1)
        if shift is not None:
            states = states + clips.spread(shift)
        frequencies = 10000 ** (-torch.arange(self.rotated_pairs, device=tokens.device) / self.rotated_pairs)
        angles = clips.positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            states = layer(states, clips, cos, sin)
        # The states are detached, so that the duration loss does not train the encoder.
        return self.mean(states).float(), self.duration(states.detach(), clips).float(), states
