"""Which frames belong to which token: searched for in training, and made from durations at synthesis."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graftwork import Packing, to_device
from graftwork_matcha.contrast import cosine_basis

_FORMANT_COEFFICIENTS = 20


@torch.no_grad()
def search_durations(means: Tensor, tokens: Packing, mels: Tensor, frames: Packing, pull: float = 0.0) -> Tensor:
    """Monotonic alignment search: each token's frames [N], at least 1, on the likeliest path through its clip.

    `pull` draws the path towards an even pace. It decides while the means do not yet differ.
    """
    with torch.autocast(means.device.type, enabled=False):
        # The log-density of a frame around a mean, less the frame's own term, which every path has once.
        clips = zip(frames.split(mels), tokens.split(means), tokens.split(-0.5 * means.square().sum(1)), strict=True)
        grids = [torch.addmm(offset, mel, mean.T) for mel, mean, offset in clips]  # each [frames, tokens]
        if pull:
            grids = [grid - pull * _off_diagonal(grid).square() for grid in grids]
        scores = torch.cat([grid.flatten() for grid in grids])
    durations = _compiled()(scores.cpu().numpy(), np.array(tokens.lengths), np.array(frames.lengths))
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


def _search(scores: np.ndarray, token_counts: np.ndarray, frame_counts: np.ndarray) -> np.ndarray:
    durations = np.zeros(token_counts.sum(), np.int64)
    first_score = first_token = 0
    for clip in range(len(token_counts)):
        tokens, frames = token_counts[clip], frame_counts[clip]
        best = np.full(tokens, -np.inf)  # of the paths that end on each token, at the current frame
        advanced = np.zeros((frames, tokens), np.bool_)
        best[0] = 0.0
        for frame in range(frames):
            row = first_score + frame * tokens
            # Downwards, so that best[token - 1] is still the previous frame's. A tie stays on the token.
            for token in range(min(frame, tokens - 1), max(0, tokens - frames + frame) - 1, -1):
                if token > 0 and (token == frame or best[token - 1] > best[token]):
                    advanced[frame, token] = True
                    best[token] = best[token - 1]
                best[token] += scores[row + token]
        token = tokens - 1
        for frame in range(frames - 1, -1, -1):
            durations[first_token + token] += 1
            token -= int(advanced[frame, token])
        first_score += frames * tokens
        first_token += tokens
    return durations


@functools.cache
def _compiled() -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    import numba

    try:
        return numba.njit(_search, cache=True)
    except RuntimeError:  # there is no folder to cache it in
        return numba.njit(_search)


def token_of_each_frame(durations: Tensor) -> Tensor:
    """One clip's durations [T], which may be fractions -> [frames], at least one. Can be exported."""
    ends = durations.cumsum(0)
    count = ends[-1].floor().clamp(min=1).long().item()
    torch._check(count >= 1)
    return (ends[None, :-1] <= torch.arange(count, device=ends.device)[:, None]).long().sum(1)
