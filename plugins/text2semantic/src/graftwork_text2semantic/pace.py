"""Moving through a text while speaking it, in the aligned layouts: never back, never past a sound, and never stuck."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from graftwork_audio.alignment import Aligner, Units
from graftwork_text2semantic.sampling import SamplingOptions

_LONGEST_UNIT = 1.5
"""Seconds, after which a model is forced to advance."""
_RUSHED_SOUNDS = 8
"""This many sounds in a row that are shorter than any in training are as good as skipped."""


def hidden_in_training(draws: np.ndarray) -> np.ndarray:
    """[1 + frames] numbers from 0 to 1 -> [frames]: which to hide. The first number decides the example's share.

    After an hour of speech, a model predicts a frame from the last one better than from the text. If it always saw
    that frame, it would follow its own mistakes when it speaks, and mumble.
    """
    return np.asarray(draws[1:] < 0.5 + 0.7 * draws[0])


class Pace:
    """Where one sentence is. For each frame, call `add_frame`, and then `advance` with the model's probabilities."""

    def __init__(self, units: Units, said: np.ndarray, frame_seconds: float, options: SamplingOptions) -> None:
        self.said, self.unit, self.lasted = said, 0, 0
        self.places: list[int] = []
        """The unit of each frame so far."""
        self._units, self._frame_seconds = units, frame_seconds
        self._sounds = (~units.pauses(said)).nonzero()[0]
        self._history = options.history
        self._spread = min(options.temperature, 1)
        self._random = np.random.default_rng([options.seed, zlib.crc32(said.tobytes())])
        self._staying, self._leave_below = 1.0, self._quantile()
        self._held: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.unit == len(self.said)

    def add_frame(self) -> None:
        self.places.append(self.unit)
        self.lasted += 1

    def hides_frame(self) -> bool:
        return bool(self._random.random() >= self._history)

    def advance(self, chances: Sequence[float]) -> int:
        """Move on by some units, or by none, and return how many. `chances[k]` is the probability of moving by k."""
        onwards = np.cumsum(chances[1 : 1 + self._furthest() - self.unit])
        if not len(onwards):
            return 0
        # As for the end of unaligned speech, the length is drawn by its own distribution function.
        self._staying *= chances[0]
        if self._staying >= self._leave_below:
            if self.lasted * self._frame_seconds < _LONGEST_UNIT:
                return 0
            if self.unit in self._sounds:  # a long pause does no harm
                self._held = self.unit
        steps = 1 + int((onwards < self._quantile() * onwards[-1]).sum())
        self.unit, self.lasted = self.unit + steps, 0
        self._staying, self._leave_below = 1.0, self._quantile()
        return steps

    def fault(self) -> str:
        """What the alignment shows to be wrong with the speech, or ""."""
        if self._held is not None:
            return f'got stuck in "{self._spelling(self._held - 3, self._held + 3)}"'
        starts = np.searchsorted(self.places, self._sounds[self._sounds < self.unit]) * self._frame_seconds
        took = starts[_RUSHED_SOUNDS:] - starts[:-_RUSHED_SOUNDS]
        for first in (took < _RUSHED_SOUNDS * Aligner.SHORTEST - self._frame_seconds).nonzero()[0]:
            return f'rushed through "{self._spelling(*self._sounds[[first, first + _RUSHED_SOUNDS]])}"'
        return ""

    def _furthest(self) -> int:
        """The last unit that the next frame may have. Only a codec with long frames fits several sounds in one."""
        if not self.places:
            return 0
        in_a_frame = math.ceil(self._frame_seconds / Aligner.SHORTEST)
        later = self._sounds[self._sounds > self.places[-1]]
        return int(later[in_a_frame - 1]) if len(later) >= in_a_frame else len(self.said)

    def _quantile(self) -> float:
        return 0.5 + self._spread * (self._random.random() - 0.5)

    def _spelling(self, start: int, end: int) -> str:
        return self._units.spelling(self.said[max(0, start) : end + 1])
