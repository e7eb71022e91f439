"""Finds the faults of clips. A clip is compared with its transcript, and with its speaker's other clips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein

from graftwork_audio.audit.listening import Clip, Levels

_WRONG_SHARE = 0.35
"""The share of wrong letters that flags a clip. Whisper's errors stay below it; unrelated sentences are above 0.55."""
_EXTRA_AT_EDGE, _MISSING_AT_EDGE, _INSIDE = 5, 4, 9
"""How many added or missing letters flag a clip. A misheard word changes letters, but seldom adds so many."""
_CLIPPED = 0.9
_SILENCE_SECONDS = 1.5
_NOISY, _NOISIER = 25.0, 8.0
"""In dB. A clip is noisy if its SNR is below the first value, and below the speaker's median by the second."""
_ABRUPT, _MORE_ABRUPT = 18.0, 15.0
"""The same two limits for how far the level at a clip's start or end is below its speech."""
_DEVIATIONS, _COSINE_DROP_RANGE = 4, (0.1, 0.15)
"""Another speaker's cosine is this many standard deviations below the median. That drop is clamped to the range."""
_MIN_CLIPS = 5
"""How many clips a speaker needs for their medians to be meaningful."""


@dataclass(frozen=True)
class Fault:
    reason: str
    detail: str
    severity: float
    """The measured value relative to its limit. From 1 upwards, the clip is flagged."""

    def describe(self) -> str:
        return f"{self.reason} ({self.detail})"


@dataclass(frozen=True)
class Flagged:
    clip: Clip
    faults: list[Fault]

    def as_json(self) -> dict[str, Any]:
        clip = self.clip
        return {
            "audio": clip.audio,
            "reasons": list(dict.fromkeys(fault.reason for fault in self.faults)),
            "details": [fault.detail for fault in self.faults],
            "text": clip.text,
            "heard": clip.heard,
            "place": clip.place,
            "id": clip.id,
        }


def find_faults(clips: Sequence[Clip]) -> list[Flagged]:
    """The clips that have a fault, worst first."""
    flagged = []
    for _, group in itertools.groupby(sorted(clips, key=lambda clip: clip.speaker), lambda clip: clip.speaker):
        speaker_clips = list(group)
        peers = speaker_clips if len(speaker_clips) >= _MIN_CLIPS else clips
        usual = Levels(*np.median([astuple(clip.levels) for clip in peers], axis=0))
        for clip, speaker_fault in itertools.zip_longest(speaker_clips, _speaker_faults(speaker_clips)):
            faults = [*_text_faults(clip.written_letters, clip.heard_letters), *_audio_faults(clip.levels, usual)]
            faults.append(speaker_fault)
            if found := [fault for fault in faults if fault and fault.severity >= 1]:
                flagged.append(Flagged(clip, sorted(found, key=lambda fault: -fault.severity)))
    return sorted(flagged, key=lambda each: -each.faults[0].severity)


def _text_faults(written: str, heard: str) -> Iterator[Fault]:
    share = Levenshtein.normalized_distance(written, heard)
    edges = []
    for edge, step in (("end", 1), ("start", -1)):
        extra, missing = _overhang(heard[::step], written[::step]), _overhang(written[::step], heard[::step])
        edges.append(Fault("cut transcript", f"it lacks {extra} letters at the {edge}", extra / _EXTRA_AT_EDGE))
        edges.append(Fault("cut audio", f"{missing} letters at the {edge} are not heard", missing / _MISSING_AT_EDGE))
    shorter, longer = sorted([written, heard], key=len)
    beyond_length = (Levenshtein.distance(written, heard) - len(longer) + len(shorter)) / max(len(shorter), 1)
    is_cut = any(fault.severity >= 1 for fault in edges) and beyond_length < _WRONG_SHARE / 2 and shorter
    if share >= _WRONG_SHARE and not is_cut:
        yield Fault("wrong transcript", f"{share:.0%} of the letters differ", 2 * share / _WRONG_SHARE)
        return
    yield from edges
    if not is_cut:
        gap = _longest_gap(written, heard)
        yield Fault("wrong transcript", f"{gap} letters in a row are added or left out", gap / _INSIDE)


def _overhang(longer: str, other: str) -> int:
    """The edits that are saved by dropping an end of `longer`: about the letters that `other` lacks there."""
    lengths = range(max(0, min(len(other), len(longer)) - _INSIDE), len(longer) + 1)
    return Levenshtein.distance(longer, other) - min(Levenshtein.distance(longer[:n], other) for n in lengths)


def _longest_gap(written: str, heard: str) -> int:
    """The most letters that one side gains on the other within a few words."""
    longest = gained = 0
    for op in Levenshtein.opcodes(written, heard):
        is_settled = op.tag == "equal" and op.src_end - op.src_start > 3
        gained = 0 if is_settled else gained + (op.dest_end - op.dest_start) - (op.src_end - op.src_start)
        longest = max(longest, abs(gained))
    return longest


def _audio_faults(levels: Levels, usual: Levels) -> Iterator[Fault]:
    yield Fault("clipping", "its peaks are flat", (1 - _CLIPPED) / max(1 - levels.flatness, 0.03))
    silence_limit = max(_SILENCE_SECONDS, 1.5 * usual.longest_silence)
    yield Fault("long silence", f"{levels.longest_silence:.1f} seconds", levels.longest_silence / silence_limit)
    noise_limit = min(_NOISY, usual.noise - _NOISIER)
    detail = f"{levels.noise:.0f} dB under the speech, and usually {usual.noise:.0f}"
    yield Fault("noise", detail, noise_limit / max(levels.noise, 5))
    for edge, level, usual_level in (("starts", levels.start, usual.start), ("ends", levels.end, usual.end)):
        limit = min(_ABRUPT, usual_level - _MORE_ABRUPT, levels.noise - 6)
        yield Fault("cut audio", f"it {edge} in the middle of a sound", 1 + (limit - level) / _ABRUPT)


def _speaker_faults(clips: Sequence[Clip]) -> Iterator[Fault]:
    """One for each clip, or none at all if the speaker has too few clips or there is no speaker encoder."""
    voices = [clip.voice for clip in clips if clip.voice is not None]
    if len(voices) < _MIN_CLIPS:
        return
    stacked = torch.stack(voices)
    cosines = F.cosine_similarity(stacked, stacked.median(0).values[None]).numpy()
    usual = np.median(cosines)
    deviation = 1.48 * np.median(np.abs(cosines - usual))  # a standard deviation that outliers do not move
    limit = np.clip(_DEVIATIONS * deviation, *_COSINE_DROP_RANGE)
    for cosine in cosines:
        yield Fault("another speaker", f"likeness {cosine:.2f}, and usually {usual:.2f}", (usual - cosine) / limit)
