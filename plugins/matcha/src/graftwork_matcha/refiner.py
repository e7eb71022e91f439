"""From tokens to a first guess at every frame. Rows are frames; see `clips`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_matcha.clips import Clips


class RefinerLayer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.conv, self.out = nn.LayerNorm(width), nn.Linear(5 * width, width), nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, states: Tensor, clips: Clips) -> Tensor:
        return states + self.out(self.drop(F.gelu(self.conv(clips.windows(self.norm(states), 5)))))


class Refiner(nn.Module):
    """Convolutions that smooth the tokens' states, which are constant within a token, into values for each frame.

    The original Matcha-TTS has none. Its flow decoder learns the same thing, but only from examples that are nearly
    all noise, and repeats the work in each step. This learns from every frame by regression, and runs once.
    """

    def __init__(self, inputs: int, width: int, outputs: int, layers: int, dropout: float, known: int = 0) -> None:
        """`known` counts the features that are given for each frame."""
        super().__init__()
        self.token, self.timing = nn.Linear(inputs, width), nn.Linear(2 + known, width)
        self.layers = nn.ModuleList(RefinerLayer(width, dropout) for _ in range(layers))
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, outputs)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, tokens: Tensor, token_of_frame: Tensor, clips: Clips, *known: Tensor) -> Tensor:
        """The encoder's states [N, W], each frame's row among them [M], and any features [M] -> [M, outputs]"""
        ones = torch.ones_like(token_of_frame)
        counts = ones.new_zeros(tokens.shape[0]).scatter_add(0, token_of_frame, ones)
        frames_left = counts.cumsum(0)[token_of_frame] - ones.cumsum(0)  # of the same token, after this one
        duration = counts[token_of_frame].float()
        timing = torch.stack([0.5 - (frames_left + 0.5) / duration, duration.log(), *known], 1)
        states = self.token(tokens).index_select(0, token_of_frame) + self.timing(timing)
        for layer in self.layers:
            states = layer(states, clips)
        return self.out(self.norm(states)).float()
