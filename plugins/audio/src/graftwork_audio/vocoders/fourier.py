"""The short-time Fourier transform as matrix products, which every ONNX runtime has. T frames, F frequencies."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_audio.mels import Mel


def covered_filters(mel: Mel) -> Tensor:
    """[bins, F]: the mel filters, without the high frequencies that none of them covers."""
    return mel.filters[:, : int(mel.filters.any(0).nonzero().max()) + 1].clone()


def filter_shares(filters: Tensor) -> Tensor:
    """[bins, F]: each filter's share of each frequency. It spreads a value for each mel bin over the bin's triangle."""
    return filters / filters.sum(0).clamp(min=1e-12)


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """[T, window] -> [T + hops − 1, hop], where a window spans `hops` hops."""
    hops = math.ceil(frames.shape[1] / hop)
    parts = F.pad(frames, (0, hops * hop - frames.shape[1])).split(hop, 1)
    total = F.pad(parts[0], (0, 0, 0, hops - 1))
    for shift in range(1, hops):
        total = total + F.pad(parts[shift], (0, 0, shift, hops - 1 - shift))
    return total


class Fourier(nn.Module):
    """A spectrum is [T, 2F]: the real parts, then the imaginary ones, of the lowest `frequencies`."""

    analysis: Tensor
    synthesis: Tensor
    window: Tensor

    def __init__(self, window: Tensor, hop: int, frequencies: int) -> None:
        super().__init__()
        self.hop, size, bins = hop, len(window), torch.arange(frequencies)
        angles = torch.outer(torch.arange(size), bins).double() * (2 * math.pi / size)
        waves = torch.cat([angles.cos(), -angles.sin()], 1) * window[:, None]  # [window, 2F]
        mirrored = torch.where((bins == 0) | (2 * bins == size), 1, 2).repeat(2)
        for name, tensor in {"analysis": waves, "synthesis": (waves * mirrored / size).T, "window": window}.items():
            self.register_buffer(name, tensor.float().contiguous(), persistent=False)

    def coverage(self, frames: int) -> Tensor:
        """The overlap-added squares of the windows, in the shape that `to_samples` returns."""
        return overlap_add(self.window.square().expand(frames, -1), self.hop)

    def to_samples(self, spectrum: Tensor) -> Tensor:
        """-> [T + hops − 1, hop], still to be divided by `coverage`."""
        return overlap_add(spectrum @ self.synthesis, self.hop)

    def to_spectrum(self, samples: Tensor, frames: int) -> Tensor:
        hops = math.ceil(len(self.window) / self.hop)
        windows = torch.cat([samples[shift : shift + frames] for shift in range(hops)], 1)
        return windows[:, : len(self.window)] @ self.analysis
