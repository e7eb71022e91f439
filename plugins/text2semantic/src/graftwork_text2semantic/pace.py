"""Tracks the position in the text during aligned synthesis. It never goes back, skips a sound or gets stuck.

A unit is one sound or pause of the text.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from graftwork_audio.alignment import Aligner, Units
from graftwork_text2semantic.sampling import SamplingOptions

_LONGEST_UNIT = 1.5
"""Seconds, after which a model is forced to advance."""
_RUSHED_SOUNDS = 8
"""If this many sounds in a row are shorter than any in training, they count as skipped."""


def frames_to_hide(frames: int, generator: torch.Generator) -> np.ndarray:
    """Choose which frames of a training example the model does not see: at least half, and often all.

    After an hour of speech, a model predicts a frame from the last one better than from the text. If it always saw
    that frame, it would follow its own mistakes when it speaks, and mumble.
    """
    draws = torch.rand(1 + frames, generator=generator).numpy()
    return draws[1:] < 0.5 + 0.7 * draws[0]


class Pace:
    """The position in one sentence. For each frame, call `add_frame`, then `advance` with the model's probabilities."""

    def __init__(self, units: Units, text: np.ndarray, frame_seconds: float, options: SamplingOptions) -> None:
        self.text = text
        self.unit = 0
        self.duration = 0
        """How many frames the current unit has lasted."""
        self.places: list[int] = []
        """The unit of each frame so far."""
        self._units, self._frame_seconds = units, frame_seconds
        self._sounds = (~units.pauses(text)).nonzero()[0]
        self._history = options.history
        self._spread = min(options.temperature, 1)
        self._random = np.random.default_rng([options.seed, zlib.crc32(text.tobytes())])
        self._stay_probability, self._leave_below = 1.0, self._quantile()
        self._stuck_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.unit == len(self.text)

    def add_frame(self) -> None:
        self.places.append(self.unit)
        self.duration += 1

    def hides_frame(self) -> bool:
        return bool(self._random.random() >= self._history)

    def advance(self, probabilities: Sequence[float]) -> int:
        """Advance by some units, or by none, and return how many. `probabilities[k]` is for advancing by k."""
        cumulative = np.cumsum(probabilities[1 : 1 + self._furthest() - self.unit])
        if not len(cumulative):
            return 0
        # As in `CodeSampler.ends`, the duration is drawn by inverting its cumulative distribution.
        self._stay_probability *= probabilities[0]
        if self._stay_probability >= self._leave_below:
            if self.duration * self._frame_seconds < _LONGEST_UNIT:
                return 0
            if self.unit in self._sounds:  # a long pause does no harm
                self._stuck_at = self.unit
        steps = 1 + int((cumulative < self._quantile() * cumulative[-1]).sum())
        self.unit, self.duration = self.unit + steps, 0
        self._stay_probability, self._leave_below = 1.0, self._quantile()
        return steps

    def fault(self) -> str:
        """Describe what the alignment shows to be wrong with the speech, or return ""."""
        if self._stuck_at is not None:
            return f'got stuck in "{self._spelling(self._stuck_at - 3, self._stuck_at + 3)}"'
        starts = np.searchsorted(self.places, self._sounds[self._sounds < self.unit]) * self._frame_seconds
        seconds = starts[_RUSHED_SOUNDS:] - starts[:-_RUSHED_SOUNDS]
        for first in (seconds < _RUSHED_SOUNDS * Aligner.SHORTEST - self._frame_seconds).nonzero()[0]:
            return f'rushed through "{self._spelling(*self._sounds[[first, first + _RUSHED_SOUNDS]])}"'
        return ""

    def _furthest(self) -> int:
        """The last unit that the next frame may have. Only a codec with long frames fits several sounds in one."""
        if not self.places:
            return 0
        sounds_in_frame = math.ceil(self._frame_seconds / Aligner.SHORTEST)
        later = self._sounds[self._sounds > self.places[-1]]
        return int(later[sounds_in_frame - 1]) if len(later) >= sounds_in_frame else len(self.text)

    def _quantile(self) -> float:
        return 0.5 + self._spread * (self._random.random() - 0.5)

    def _spelling(self, start: int, end: int) -> str:
        return self._units.spelling(self.text[max(0, start) : end + 1])
