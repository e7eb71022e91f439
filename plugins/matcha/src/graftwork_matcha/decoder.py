"""The flow decoder: a U-Net that predicts the velocity from a noisy mel to speech. Rows are frames; see `clips`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_matcha.clips import Clips
from graftwork_matcha.settings import NORM_GROUPS, MatchaSettings


class Unit(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Linear(3 * inputs, width), nn.GroupNorm(NORM_GROUPS, width)

    def forward(self, states: Tensor, clips: Clips) -> Tensor:
        return F.mish(clips.group_norm(self.conv(clips.windows(states)), self.norm))


class SnakeBeta(nn.Module):
    """x + sin²(αx) / β, with α and β kept as logarithms."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha, self.beta = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, states: Tensor) -> Tensor:
        return torch.addcmul(states, (states * self.alpha.exp()).sin().square(), 1 / (self.beta.exp() + 1e-9))


class DecoderLayer(nn.Module):
    def __init__(self, settings: MatchaSettings) -> None:
        super().__init__()
        width, attended = settings.decoder_width, settings.decoder_heads * settings.decoder_head_width
        self.head_shape = (-1, settings.decoder_heads, settings.decoder_head_width)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, attended, bias=False) for _ in range(3))
        self.out = nn.Linear(attended, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.snake, self.drop = SnakeBeta(4 * width), nn.Dropout(settings.dropout / 2)

    def forward(self, states: Tensor, clips: Clips) -> Tensor:
        normed = self.attention_norm(states)
        query, key, value = (layer(normed).view(self.head_shape) for layer in (self.query, self.key, self.value))
        states = states + self.drop(self.out(clips.attend(query, key, value)))
        return states + self.contract(self.drop(self.snake(self.expand(self.feed_forward_norm(states)))))


class Stage(nn.Module):
    """A residual block conditioned on the time, then transformer layers."""

    def __init__(self, settings: MatchaSettings, inputs: int) -> None:
        super().__init__()
        width = settings.decoder_width
        self.first, self.second = Unit(inputs, width), Unit(width, width)
        self.time, self.bypass = nn.Linear(4 * width, width), nn.Linear(inputs, width)
        self.layers = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))

    def forward(self, states: Tensor, clips: Clips, time: Tensor) -> Tensor:
        inner = self.first(states, clips) + clips.spread(self.time(time))
        states = self.second(inner, clips) + self.bypass(states)
        for layer in self.layers:
            states = layer(states, clips)
        return states


class Shortcut(nn.Module):
    """The exact velocity if frames were Gaussian around their means, with a learned correction of its gain.

    Most of the velocity is the input's noise, negated. Without this a U-Net spends its first thousands of steps,
    and many of its channels, on carrying that through. The original has no such path.
    """

    VARIANCE = 1 / 16  # of a normalised mel's fine detail, roughly

    def __init__(self, time_width: int, bins: int) -> None:
        super().__init__()
        self.gain = nn.Linear(time_width, bins)
        nn.init.zeros_(self.gain.weight)
        nn.init.zeros_(self.gain.bias)

    def forward(self, noisy: Tensor, means: Tensor, clips: Clips, time: Tensor, embedded_time: Tensor) -> Tensor:
        t = time[:, None]
        gain = (t * self.VARIANCE - (1 - t)) / (t * t * self.VARIANCE + (1 - t) ** 2) + self.gain(embedded_time)
        return means + clips.spread(gain) * (noisy - clips.spread(t) * means)


class Decoder(nn.Module):
    def __init__(self, settings: MatchaSettings, bins: int, voice_width: int) -> None:
        super().__init__()
        width, inputs = settings.decoder_width, 2 * bins + voice_width
        self.frequencies = inputs // 2
        self.time_in, self.time_out = nn.Linear(inputs, 4 * width), nn.Linear(4 * width, 4 * width)
        self.down = nn.ModuleList([Stage(settings, inputs), Stage(settings, width)])
        self.middle = nn.ModuleList(Stage(settings, width) for _ in range(settings.decoder_middle))
        self.up = nn.ModuleList([Stage(settings, 2 * width), Stage(settings, 2 * width)])
        self.halve, self.after_down, self.after_up = (nn.Linear(3 * width, width) for _ in range(3))
        self.final, self.out = Unit(width, width), nn.Linear(width, bins)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        # A transposed convolution of kernel 4 and stride 2, initialised as torch's is.
        self.redouble = nn.Linear(width, 4 * width, bias=False)
        bound = (4 * width) ** -0.5
        nn.init.uniform_(self.redouble.weight, -bound, bound)
        self.redouble_bias = nn.Parameter(torch.empty(width).uniform_(-bound, bound))
        self.shortcut = Shortcut(4 * width, bins) if settings.shortcut else None
        if settings.shortcut:
            nn.init.zeros_(self.out.weight)  # so that training starts from the shortcut alone

    def forward(self, noisy: Tensor, means: Tensor, clips: Clips, time: Tensor, voices: Tensor | None) -> Tensor:
        """noisy and means [N, bins], time [B] from 0 (noise) to 1, voices [B, V] -> the velocity [N, bins]"""
        frequencies = 1000 * 10000 ** (
            -torch.arange(self.frequencies, device=time.device) / max(1, self.frequencies - 1)
        )
        angles = time[:, None] * frequencies
        embedded = F.mish(self.time_out(F.silu(self.time_in(torch.cat([angles.sin(), angles.cos()], 1)))))
        half = clips.halved

        states = torch.cat([noisy, means] if voices is None else [noisy, means, clips.spread(voices)], 1)
        fine = self.down[0](states, clips, embedded)
        coarse = self.down[1](self.halve(clips.even_windows(fine)), half, embedded)
        states = self.after_down(half.windows(coarse))
        for stage in self.middle:
            states = stage(states, half, embedded)
        states = self.up[0](torch.cat([states, coarse], 1), half, embedded)
        states = clips.overlap_add(self.redouble(states)) + self.redouble_bias
        states = self.up[1](torch.cat([states, fine], 1), clips, embedded)
        velocity = self.out(self.final(self.after_up(clips.windows(states)), clips)).float()
        return velocity if self.shortcut is None else velocity + self.shortcut(noisy, means, clips, time, embedded)
