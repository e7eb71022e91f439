"""A recording of any length and nearly any format, read as a stream and never written."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from graftwork import UserError
from graftwork_audio.waves import MAX_RATE, MIN_RATE

_BLOCK = 2**16


class Span(NamedTuple):
    """In seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def overlaps_any(self, others: Sequence[Span]) -> bool:
        """`others` must be sorted, and must not overlap each other."""
        before = bisect.bisect_left(others, self.end, key=lambda other: other.start)
        return before > 0 and others[before - 1].end > self.start


class Recording:
    """The first audio track of a file, in mono at its own rate."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = 0
        """How many packets the latest pass could not decode. They are skipped, as media players do."""
        with self._opened() as container:
            self.rate: int = container.streams.audio[0].rate
            self.stated_seconds: float = (container.duration or 0) / av.time_base
        if not MIN_RATE <= self.rate <= MAX_RATE:
            raise self._undecodable(f"its sample rate is {self.rate} Hz")

    def blocks(self) -> Iterator[np.ndarray]:
        """All samples, a second or two at a time."""
        current_format, resampler = None, av.AudioResampler()
        with self._opened() as container:
            for frame in self._frames(container):
                if (
                    frame_format := (frame.format.name, frame.layout.name, frame.rate)
                ) != current_format:  # joined files may differ
                    yield from map(_mono, resampler.resample(None))
                    current_format, resampler = frame_format, av.AudioResampler("flt", frame.layout, self.rate, _BLOCK)
                frame.pts = None
                yield from map(_mono, resampler.resample(frame))
            yield from map(_mono, resampler.resample(None))

    def parts(self, spans: Iterable[Span]) -> Iterator[np.ndarray]:
        """Yield the samples of sorted spans. The whole file is decoded, as seeking is inexact in compressed files."""
        blocks, buffer, offset = self.blocks(), np.zeros(0, np.float32), 0
        for span in spans:
            start, end = round(span.start * self.rate), round(span.end * self.rate)
            while offset + len(buffer) < end and (block := next(blocks, None)) is not None:
                dropped = min(len(buffer), start - offset)
                buffer, offset = np.concatenate([buffer[dropped:], block]), offset + dropped
            yield buffer[start - offset : end - offset]

    def _frames(self, container: Any) -> Iterator[Any]:
        self.damaged = 0
        for packet in container.demux(container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                self.damaged += 1

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # FFmpeg gets an open file and no protocols, because it could treat a name or a playlist entry as a URL.
            with (
                self.path.open("rb") as file,
                av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
            ):
                if not container.streams.audio or container.streams.audio[0].codec_context is None:
                    raise self._undecodable("it has no audio track of a known kind")
                yield container
        except (av.FFmpegError, OSError) as error:
            is_empty = self.path.is_file() and not self.path.stat().st_size
            raise self._undecodable("the file is empty" if is_empty else str(error.strerror)) from error

    def _undecodable(self, cause: str) -> UserError:
        fix = "Check that it plays, and copy or export it again."
        return UserError(f"it cannot be decoded ({cause}). {fix}", place=str(self.path))


def _mono(frame: Any) -> np.ndarray:
    channels = frame.to_ndarray().reshape(frame.samples, -1)
    mixed = channels @ np.full(channels.shape[1], 1 / channels.shape[1], np.float32)
    return np.asarray(np.nan_to_num(mixed, posinf=0, neginf=0))
