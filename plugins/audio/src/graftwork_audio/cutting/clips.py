"""A clip, the checks that can reject it, and the normalisation of its audio."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from anyascii import anyascii

from graftwork_audio.cutting.pauses import Speech
from graftwork_audio.cutting.recording import Span

_SHORTEST = 0.25
_LEVEL, _PEAK = 0.1, 0.95
"""The target RMS of a clip's louder half, and the highest peak. That RMS is -20 dB, so the whole clip is near -23."""
_FADE = 0.005
_ODD_PACE, _FAINT = 1.8, 8
"""By what factor a clip's letters per second, or its level, may differ from the recording's median."""
_MIN_SECONDS_FOR_PACE = 2.0
"""Clips of a word or two may have any pace."""


@dataclass
class Clip:
    span: Span
    """From the first word to the last."""
    text: str = ""
    heard: str = ""
    speaker: str = ""
    """Empty unless the subtitles name one."""
    doubt: str = ""
    """Why it is left out; empty for a clip that is kept."""


def check_length(clip: Clip, longest: float) -> None:
    if clip.doubt:
        return
    if clip.span.seconds > longest:
        clip.doubt = "too long: no pause to cut it at; raise --max-seconds to keep it"
    elif clip.span.seconds < _SHORTEST:
        clip.doubt = "too short: less than a word"


def check_outliers(clips: Sequence[Clip], speech: Speech) -> None:
    """Reject clips whose level or pace is unlike the rest of their recording."""
    if not (kept := [clip for clip in clips if not clip.doubt]):
        return
    usual_level = statistics.median(speech.level(clip.span) for clip in kept)
    usual_pace = statistics.median(map(_pace, kept))
    for clip in kept:
        if speech.level(clip.span) < usual_level / _FAINT:
            clip.doubt = "too faint: far quieter than the rest, as a voice in the background is"
        elif _pace(clip) > usual_pace * _ODD_PACE:
            clip.doubt = "odd pace: more text than fits the time"
        elif _pace(clip) < usual_pace / _ODD_PACE and clip.span.seconds >= _MIN_SECONDS_FOR_PACE:
            clip.doubt = "odd pace: too little text for the time"


def is_clipped(samples: np.ndarray) -> bool:
    return bool((np.abs(samples) >= 0.99).mean() > 0.01)


def normalised(samples: np.ndarray, level: float, rate: int) -> np.ndarray:
    """Scale to the target loudness as far as the peaks allow, and fade both ends so that they do not click."""
    samples = samples - samples.mean()
    ramp = np.minimum(np.arange(len(samples), dtype=np.float32) / (_FADE * rate), 1)
    return np.asarray(samples * ramp * ramp[::-1] * min(_LEVEL / level, _PEAK / np.abs(samples).max()))


def _pace(clip: Clip) -> float:
    """Letters per second. A digit takes about as long to say as four letters."""
    letters = sum(4 if letter.isdigit() else letter.isalpha() for letter in anyascii(clip.text))
    return letters / clip.span.seconds
