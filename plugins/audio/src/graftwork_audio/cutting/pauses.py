"""Where a recording has speech, by Silero's voice activity detector, and at which of its pauses to cut."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import soxr
import torch

from graftwork import UserError, track
from graftwork_audio.cutting.recording import Recording, Span

_RATE, _FRAME = 16_000, 512
_FRAME_SECONDS = _FRAME / _RATE
_MINUTE, _LEAD_IN = 60 * _RATE, 64 * _FRAME
"""How many samples the detector gets at once, and how many earlier ones are repeated to warm up its state."""
_SILENT = 1e-9
"""The mean square of a 16-bit file's dither."""
_SENTENCE_PAUSE, _LONG_PAUSE = 0.4, 1.0
"""In seconds. A sentence pause ends a clip unless that leaves a side under `_SHORT`. A long pause always ends one."""
_SHORT = 2.0
_BEFORE, _AFTER = 0.1, 0.12
"""Seconds kept around speech, for soft consonants that the detector misses."""
MARGINS = _BEFORE + _AFTER


@dataclass(frozen=True)
class Speech:
    """Where a recording has speech, and how loud it is."""

    recording: Recording
    runs: list[Span]
    """The stretches of speech without a pause."""
    power: np.ndarray
    """The mean square of each frame."""

    def level(self, span: Span) -> float:
        """The root mean square of the louder half of `span`, which its pauses do not change."""
        power = np.sort(self.power[_frames(span)])
        return math.sqrt(power[len(power) // 2 :].mean())

    def samples(self, spans: Iterable[Span]) -> Iterator[np.ndarray]:
        """The audio of each span, with its margins. The spans must be in order."""
        return self.recording.parts(map(self.with_margins, spans))

    def with_margins(self, span: Span) -> Span:
        """Widen a span that begins and ends with speech. Each margin takes at most half of the neighbouring pause."""
        before = np.searchsorted(self._edges, span.start)
        after = np.searchsorted(self._edges, span.end, "right")
        start = max(span.start - _BEFORE, (self._edges[before - 1] + span.start) / 2 if before else 0)
        limit = (self._edges[after] + span.end) / 2 if after < len(self._edges) else len(self.power) * _FRAME_SECONDS
        return Span(round(float(start), 3), round(float(min(span.end + _AFTER, limit)), 3))

    def without_margins(self, span: Span) -> Span:
        """The reverse of `with_margins`, whose times are rounded to milliseconds."""
        first, after = np.searchsorted(self._edges, [span.start - 0.001, span.end + 0.001])
        return Span(self._edges[first], self._edges[after - 1]) if after - first > 1 else span

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.ravel(self.runs)


def find_speech(recording: Recording, longest: float) -> Speech:
    """Runs longer than `longest` seconds are split at any gap that was too brief for the detector to notice."""
    silero = _silero()
    detector = silero.load_silero_vad(sequence=True)
    probabilities, powers, lead_in = [np.zeros(0)], [np.zeros(0)], np.zeros(0, np.float32)
    minutes = math.ceil(recording.stated_seconds / 60) or None
    for samples in track(_minutes(recording), f"{recording.path.name}: finding pauses, a minute at a time", minutes):
        audio = np.concatenate([lead_in, samples])
        gain = 0.5 / max(float(np.abs(audio).max()), 1e-3)  # the detector misses very quiet speech
        probabilities.append(detector.audio_forward(gain * audio)[len(lead_in) // _FRAME :])
        powers.append(np.square(samples).reshape(-1, _FRAME).mean(1))
        lead_in = samples[-_LEAD_IN:]
    power = np.concatenate(powers)
    found = silero.get_speech_timestamps_from_probs(
        np.concatenate(probabilities), min_speech_duration_ms=100, min_silence_duration_ms=60, speech_pad_ms=0
    )
    if not found:
        cause = "it is silent" if power.max(initial=0) < _SILENT else "no speech was found in it"
        cause = cause if len(power) else "it holds no sound that can be decoded"
        raise UserError(f"{cause}. Check that it plays, and that it is the right file.", place=str(recording.path))
    runs = (Span(run["start"] / _RATE, run["end"] / _RATE) for run in found)
    return Speech(recording, [part for run in runs for part in _split_long_run(run, power, longest)], power)


def group(runs: Sequence[Span], longest: float) -> list[range]:
    """Group the runs into clips, as ranges of their indices. The longest pauses are cut first."""
    starts, ends = np.reshape(runs, (-1, 2)).T
    groups, pending = [], [range(len(runs))] if runs else []
    while pending:
        indices = pending.pop()
        first, last = indices[0], indices[-1]
        pauses = starts[first + 1 : last + 1] - ends[first:last]
        shorter_side = np.minimum(ends[first:last] - starts[first], ends[last] - starts[first + 1 : last + 1])
        wanted = (pauses >= _LONG_PAUSE) | ((pauses >= _SENTENCE_PAUSE) & (shorter_side >= _SHORT))
        if len(indices) > 1 and (wanted.any() or ends[last] - starts[first] > longest):
            cut = 1 + int((pauses + 2 * wanted + (shorter_side >= _SHORT)).argmax())
            pending += [indices[cut:], indices[:cut]]
        else:
            groups.append(indices)
    return groups


def _split_long_run(run: Span, power: np.ndarray, longest: float) -> list[Span]:
    """Split a run that is too long at its quietest tenth of a second, if that is 20 dB below the rest."""
    if run.seconds <= longest:
        return [run]
    inner = _frames(Span(run.start + run.seconds / 8, run.end - run.seconds / 8))
    smooth = np.convolve(power[inner], np.ones(3) / 3, "valid")
    if smooth.min() > smooth.mean() / 100:
        return [run]
    gap = (inner.start + int(smooth.argmin()) + 1) * _FRAME_SECONDS
    halves = Span(run.start, gap), Span(gap + _FRAME_SECONDS, run.end)
    return [part for half in halves for part in _split_long_run(half, power, longest)]


def _frames(span: Span) -> slice:
    return slice(round(span.start / _FRAME_SECONDS), round(span.end / _FRAME_SECONDS))


def _minutes(recording: Recording) -> Iterator[np.ndarray]:
    """Yield the recording a minute at a time, at the detector's sample rate and padded to whole frames."""
    resampler, buffer = soxr.ResampleStream(recording.rate, _RATE, 1), np.zeros(0, np.float32)
    flush = np.zeros(0, np.float32)
    for block in itertools.chain(recording.blocks(), [flush]):
        buffer = np.concatenate([buffer, resampler.resample_chunk(block, last=block is flush)])
        while len(buffer) >= _MINUTE:
            yield buffer[:_MINUTE]
            buffer = buffer[_MINUTE:]
    if len(buffer):
        yield np.pad(buffer, (0, -len(buffer) % _FRAME))


def _silero() -> Any:
    """Import silero_vad, which sets torch to one thread, and restore the number of threads."""
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)
    return silero_vad
