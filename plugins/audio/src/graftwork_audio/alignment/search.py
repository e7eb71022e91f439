"""Monotonic alignment search: the best path through a clip on which every token gets at least one frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np


def best_durations(scores: np.ndarray, token_counts: Sequence[int], frame_counts: Sequence[int]) -> np.ndarray:
    """Each token's number of frames. `scores` has each clip's [frames, tokens] log-likelihoods, flattened."""
    return _compiled()(scores, np.array(token_counts), np.array(frame_counts))


def _search(scores: np.ndarray, token_counts: np.ndarray, frame_counts: np.ndarray) -> np.ndarray:
    durations = np.zeros(token_counts.sum(), np.int64)
    first_score = first_token = 0
    for clip in range(len(token_counts)):
        tokens, frames = token_counts[clip], frame_counts[clip]
        best = np.full(tokens, -np.inf)  # the score of the best path to each token at the current frame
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
