"""Which frames belong to which token. Training searches for this, and synthesis derives it from durations."""

from __future__ import annotations

import torch
from torch import Tensor

from graftwork import Packing, to_device
from graftwork_audio.alignment import best_durations
from graftwork_audio.mels import cosine_basis

_FORMANT_COEFFICIENTS = 20


@torch.no_grad()
def search_durations(means: Tensor, tokens: Packing, mels: Tensor, frames: Packing, pull: float = 0.0) -> Tensor:
    """Monotonic alignment search: each token's frames [N], at least 1, on the likeliest path through its clip.

    `pull` penalises paths that stray from the diagonal. Early in training, when the means are alike, it decides.
    """
    with torch.autocast(means.device.type, enabled=False):
        # A frame's Gaussian log-density, without the term that depends only on the frame and is the same on all paths.
        clips = zip(frames.split(mels), tokens.split(means), tokens.split(-0.5 * means.square().sum(1)), strict=True)
        grids = [torch.addmm(offset, mel, mean.T) for mel, mean, offset in clips]  # each [frames, tokens]
        if pull:
            grids = [grid - pull * _off_diagonal(grid).square() for grid in grids]
        scores = torch.cat([grid.flatten() for grid in grids])
    durations = best_durations(scores.cpu().numpy(), tokens.lengths, frames.lengths)
    return to_device(torch.from_numpy(durations), means.device)


@torch.no_grad()
def formants(mels: Tensor) -> Tensor:
    """[M, bins] -> the low cepstrum. It tells phonemes apart better than a mel, which is mostly loudness and pitch."""
    cosines = cosine_basis(mels.shape[1], mels.device)[:, :_FORMANT_COEFFICIENTS]
    order = torch.arange(cosines.shape[1], device=mels.device)
    weights = ((order + 1) / 4).clamp(max=1)  # the first coefficients vary most
    with torch.autocast(mels.device.type, enabled=False):
        return mels @ (cosines * weights)


def _off_diagonal(grid: Tensor) -> Tensor:
    frame, token = (torch.linspace(0, 1, count, device=grid.device) for count in grid.shape)
    return frame[:, None] - token


def token_of_each_frame(durations: Tensor) -> Tensor:
    """One clip's durations [T], which may be fractions -> [frames], with at least one frame. It can be exported."""
    ends = durations.cumsum(0)
    count = ends[-1].floor().clamp(min=1).long().item()
    torch._check(count >= 1)
    return (ends[None, :-1] <= torch.arange(count, device=ends.device)[:, None]).long().sum(1)
