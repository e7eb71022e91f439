"""A forced aligner that needs no download: three Gaussians for each sound, fitted on the corpus from a flat start.

T frames, U units, S states, F features.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from graftwork import Assets, UserError, track
from graftwork_audio.alignment.search import best_durations
from graftwork_audio.alignment.units import Units
from graftwork_audio.mels import Mel, cosine_basis
from graftwork_audio.waves import in_parallel, load_audio

_MEL = Mel(sample_rate=16000, hop=160, fft=400, bins=40)
_CEPSTRA, _DELTAS = 14, 6
_DYNAMIC_RANGE = 8.0
"""Log-mels are floored this far below a clip's peak, so that digital silence and room noise look the same."""
_ROUNDS, _MAX_CLIPS = 14, 600
_PRIOR_FRAMES = 10
"""Each state's statistics include this many frames of the corpus average, which smooths those of rare sounds."""
_STATES = 3
"""A sound has three states: its start, middle and end. A pause has one."""
_SILENCE = 0
_PAUSE_COST = 1.0
"""A penalty on each frame of a pause, so that a pause gets frames only where there is silence."""


class Aligner:
    SHORTEST = _STATES * _MEL.hop / _MEL.sample_rate
    """The minimum length of a sound, in seconds."""

    def __init__(self, units: Units, means: Tensor, variances: Tensor) -> None:
        self.units, self.means, self.variances = units, means, variances  # [3 × symbols, F]

    @classmethod
    def load(cls, assets: Assets, units: Units) -> Aligner:
        return cls(units, **assets.load_tensors("aligner"))

    def store(self, assets: Assets) -> None:
        assets.save_tensors("aligner", {"means": self.means, "variances": self.variances})

    @classmethod
    def fit(cls, units: Units, clips: Sequence[tuple[str | Path, np.ndarray]]) -> Aligner:
        """`clips` has each recording's path, and the units of its text."""
        chosen = clips[:: math.ceil(len(clips) / _MAX_CLIPS)]
        loaded = in_parallel(lambda clip: (_features(clip[0]), _states(units, clip[1])[0]), chosen)
        usable = [(features, states) for features, states in loaded if len(states) <= len(features)]
        if not usable:
            raise UserError("--data: every clip is too short for its text. Check that they belong together.")
        frames = torch.cat([features for features, _ in usable])
        durations = [_initial_durations(features, states) for features, states in usable]
        for _ in track(range(_ROUNDS), "Aligning text and speech", _ROUNDS):
            frame_states = np.concatenate(
                [states.repeat(own) for (_, states), own in zip(usable, durations, strict=True)]
            )
            aligner = cls(units, *_gaussians(frames, torch.from_numpy(frame_states), _STATES * len(units.is_pause)))
            durations = [aligner._durations(features, states) for features, states in usable]
        return aligner

    def ends(self, path: str | Path, said: np.ndarray) -> np.ndarray:
        """[U]: the second at which each unit ends in a recording. Too short a clip raises a `UserError`."""
        features = _features(path)
        states, last_states = _states(self.units, said)
        if len(states) > len(features):
            raise UserError(
                f"the text has {len(said)} sounds and pauses, too many for so short a clip. "
                "Check that they belong together."
            )
        return np.asarray(self._durations(features, states).cumsum()[last_states] * _MEL.hop / _MEL.sample_rate)

    def _durations(self, features: Tensor, states: np.ndarray) -> np.ndarray:
        precisions = 1 / self.variances
        constants = (self.means.square() * precisions + self.variances.log()).sum(1)
        densities = features @ (self.means * precisions).T - 0.5 * (features.square() @ precisions.T + constants)
        scores = densities.numpy()[:, states]  # [T, S]

        # The search gives every state a frame. A pause may borrow that one from its neighbour, and returns it below.
        pauses = (states == _SILENCE).nonzero()[0]
        neighbours = np.abs(pauses - 1)
        scores[:, pauses] = np.maximum(scores[:, pauses], scores[:, neighbours]) - _PAUSE_COST
        durations = best_durations(scores.ravel(), [len(states)], [len(features)])
        durations[pauses] -= 1
        np.add.at(durations, neighbours, 1)
        return durations


def _features(path: str | Path) -> Tensor:
    """[T, F]: cepstra and their deltas. Subtracting the clip's mean removes much of the speaker and the room."""
    mel = torch.from_numpy(_MEL(load_audio(path, _MEL.sample_rate))).double()
    if len(mel) < 2:
        return mel.new_zeros(0, _CEPSTRA + _DELTAS)
    cepstra = mel.clamp(min=mel.max() - _DYNAMIC_RANGE) @ cosine_basis(_MEL.bins)[:, :_CEPSTRA].double()
    (slopes,) = torch.gradient(cepstra[:, :_DELTAS], dim=0)
    return torch.cat([cepstra - cepstra.mean(0), slopes], 1)


def _states(units: Units, said: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states that the units pass through [S], and the index of each unit's last state [U]."""
    states = [
        [_SILENCE] if is_pause else range(_STATES * symbol, _STATES * (symbol + 1))
        for symbol, is_pause in zip(said[:, 0], units.pauses(said), strict=True)
    ]
    return np.concatenate(states), np.cumsum([len(own) for own in states]) - 1


def _initial_durations(features: Tensor, states: np.ndarray) -> np.ndarray:
    """The first guess: the quiet ends of a clip are its outer pauses, and the sounds share the rest equally."""
    loudness = features[:, 0].numpy()
    first, last = (loudness >= loudness.mean()).nonzero()[0][[0, -1]]
    sounds = (states != _SILENCE).cumsum()
    ends = first + (last + 1 - first) * sounds // sounds[-1]
    ends[-1] = len(features)
    return np.diff(ends, prepend=0)


def _gaussians(frames: Tensor, states: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """frames [N, F], and the state of each [N] -> each state's means and variances [count, F]"""
    weights = torch.bincount(states, minlength=count)[:, None] + _PRIOR_FRAMES

    def average(values: Tensor) -> Tensor:
        return (_PRIOR_FRAMES * values.mean(0)).repeat(count, 1).index_add_(0, states, values) / weights

    means = average(frames)
    return means, (average(frames.square()) - means.square()).clamp(min=1e-3)
