"""A clip, the reasons to doubt one, and its sound as it is written."""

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
"""Of the louder half of a clip: -20 dB, which puts the whole near -23."""
_FADE = 0.005
_ODD_PACE, _FAINT = 1.8, 8
"""Factors from the recording's median, in letters a second and in level."""
_TIMED_FROM = 2.0
"""Clips of a word or two may have any pace."""


@dataclass
class Clip:
    span: Span
    """From the first word to the last."""
    text: str = ""
    heard: str = ""
    speaker: str = ""
    """Where the subtitles name one."""
    doubt: str = ""
    """Why it is left out; empty for a clip that is kept."""


def doubt_length(clip: Clip, longest: float) -> None:
    if clip.span.seconds > longest:
        clip.doubt = clip.doubt or "too long: no pause to cut it at; raise --max-seconds to keep it"
    elif clip.span.seconds < _SHORTEST:
        clip.doubt = clip.doubt or "too short: less than a word"


def doubt_outliers(clips: Sequence[Clip], speech: Speech) -> None:
    """Clips that are unlike the rest of their recording."""
    if not (kept := [clip for clip in clips if not clip.doubt]):
        return
    usual_level = statistics.median(speech.level(clip.span) for clip in kept)
    usual_pace = statistics.median(map(_pace, kept))
    for clip in kept:
        if speech.level(clip.span) < usual_level / _FAINT:
            clip.doubt = "too faint: far quieter than the rest, as a voice in the background is"
        elif _pace(clip) > usual_pace * _ODD_PACE:
            clip.doubt = "odd pace: more text than fits the time"
        elif _pace(clip) < usual_pace / _ODD_PACE and clip.span.seconds >= _TIMED_FROM:
            clip.doubt = "odd pace: too little text for the time"


def is_overdriven(samples: np.ndarray) -> bool:
    return bool((np.abs(samples) >= 0.99).mean() > 0.01)


def levelled(samples: np.ndarray, level: float, rate: int) -> np.ndarray:
    """At one loudness, as far as its peaks allow, and faded at both ends so that they do not click."""
    samples = samples - samples.mean()
    ramp = np.minimum(np.arange(len(samples), dtype=np.float32) / (_FADE * rate), 1)
    return np.asarray(samples * ramp * ramp[::-1] * min(_LEVEL / level, _PEAK / np.abs(samples).max()))


def _pace(clip: Clip) -> float:
    """Letters a second. A digit takes as long as about four."""
    letters = sum(4 if letter.isdigit() else letter.isalpha() for letter in anyascii(clip.text))
    return letters / clip.span.seconds
