"""Sound as mono float32 samples in [-1, 1]: from files, to files, and many clips at once."""

from __future__ import annotations

import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import soundfile
import soxr
import torch

from graftwork import UserError

__all__ = ["in_parallel", "load_audio", "wav_bytes"]

T = TypeVar("T")
R = TypeVar("R")

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
MIN_SECONDS, MAX_SECONDS = 0.05, 300
MIN_RATE, MAX_RATE, MAX_CHANNELS = 4000, 384_000, 8
MAX_SAMPLES = 64_000_000
"""The limit for all channels together. A FLAC file of a few kilobytes can hold gigabytes of silence."""
CUT_IT = "Cut long recordings into clips first: `graftwork cut RECORDINGS --out corpus`, then train on that."
_SILENCE = 2e-4  # from peak to peak: the dither of a 16-bit file
_STREAMED_BYTES, _STREAMED_SECONDS = 10**9, 3600
_ROUNDING = 0.05  # the error of times that are rounded to a tenth of a second


class Recording(NamedTuple):
    samples: np.ndarray
    rate: int
    channels: int


@contextmanager
def _opened(path: str | os.PathLike[str], name: str) -> Iterator[soundfile.SoundFile]:
    if not os.path.isfile(path):
        raise UserError(f"there is no audio file {path}. Check the path.")
    try:
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            if not MIN_RATE <= file.samplerate <= MAX_RATE or file.channels > MAX_CHANNELS:
                raise UserError(
                    f"{name} has {file.channels} channels at {file.samplerate} Hz. "
                    f"Convert it to at most {MAX_CHANNELS} channels at {MIN_RATE} to {MAX_RATE} Hz."
                )
            if file.frames or file.format != "WAV":
                yield file
                return
        with soundfile.SoundFile(_with_unbounded_size(path)) as file:
            yield file
    except (soundfile.SoundFileError, TypeError, ValueError) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise UserError(f"{name} cannot be decoded ({cause}). Convert it to WAV, FLAC, MP3 or Ogg.") from error


def _with_unbounded_size(path: str | os.PathLike[str]) -> io.BytesIO:
    """Some programs that write a WAV to a pipe declare a size of 0, which libsndfile believes."""
    with open(path, "rb") as file:
        return io.BytesIO(file.read(_STREAMED_BYTES).replace(b"data\0\0\0\0", b"data\xff\xff\xff\x7f", 1))


def decode(path: str | os.PathLike[str], name: str = "") -> Recording:
    """Decode a clip to mono at its own sample rate. An unusable clip raises a `UserError` that calls it `name`."""
    name = name or os.fspath(path)
    with _opened(path, name) as file:
        rate, channels, log = file.samplerate, file.channels, file.extra_info
        if file.frames > MAX_SECONDS * rate:
            raise UserError(f"{name} is longer than {MAX_SECONDS} seconds. {CUT_IT}")
        _check_sample_count(file.frames * channels, name)
        samples = file.read(dtype="float32", always_2d=True).mean(1)

    if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE):
        declared, held = int(sizes[1]), int(sizes[2])
        # A program that streams a WAV cannot know its size, and declares a huge one. The value differs by program.
        is_streamed = declared >= _STREAMED_BYTES or declared * len(samples) > held * _STREAMED_SECONDS * rate
        if declared > 1.01 * held and not is_streamed:
            raise UserError(f"{name} is cut short: it holds {held} of {declared} bytes. Copy it again.")
    if len(samples) < MIN_SECONDS * rate:
        raise UserError(f"{name} is too short for speech ({len(samples) / rate:.3f} seconds). Remove it.")
    if not np.abs(samples).max() < 16:  # also NaN. Float files may overshoot 1, but not by this much.
        raise UserError(f"{name} has samples far outside -1 to 1, or not finite. Export it again.")
    if np.ptp(samples) < _SILENCE:
        when = " once its channels are mixed" if channels > 1 else ""
        raise UserError(f"{name} is silent{when}. Replace or remove it.")
    return Recording(samples, rate, channels)


def cut(path: str, start: float, end: float | None, name: str) -> bytes | None:
    """An audio file with exactly the samples from `start` to `end` seconds; `None` where that is all of them."""
    with _opened(path, name) as file:
        rate, length = file.samplerate, file.frames / file.samplerate
        end = length if end is None else end
        if start >= length or end > length + _ROUNDING:
            raise UserError(
                f"{name} ends at {length:g} seconds, so it has no part from {start:g} to {end:g}. "
                "Check the times, which are in seconds."
            )
        if start == 0 and end >= length - _ROUNDING:
            return None
        if not 0 < end - start <= MAX_SECONDS:
            raise UserError(f"the clip is from {start:g} to {end:g} seconds. Give it 0.05 to {MAX_SECONDS} seconds.")
        _check_sample_count(round((end - start) * rate) * file.channels, name)
        file.seek(round(start * rate))
        dtype, subtype = ("int16", "PCM_16") if file.subtype == "PCM_16" else ("float32", "FLOAT")
        samples = file.read(round(end * rate) - round(start * rate), dtype, always_2d=True)
    part = io.BytesIO()
    soundfile.write(part, samples, rate, subtype, format="AU")  # a WAV of floats would hold the time of writing
    return part.getvalue()


def _check_sample_count(count: int, name: str) -> None:
    if count > MAX_SAMPLES:
        raise UserError(f"{name} has a clip of over {MAX_SAMPLES:,} samples. Convert it to mono, at 48,000 Hz or less.")


def load_audio(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """The clip in mono at `rate`. A missing, undecodable, silent, very short or overlong one is a `UserError`."""
    samples, own_rate, _ = decode(path)
    return samples if own_rate == rate else np.asarray(soxr.resample(samples, own_rate, rate))


def wav_bytes(samples: np.ndarray | torch.Tensor, rate: int) -> bytes:
    """A 16-bit WAV file. Sound that would clip is turned down instead."""
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().float().cpu().numpy()
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    file = io.BytesIO()
    soundfile.write(file, samples / np.abs(samples).max(initial=1), rate, "PCM_16", format="WAV")
    return file.getvalue()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Like `itertools.batched`, which needs Python 3.12."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on as many threads as torch uses, in order, reading only a little ahead.

    Decoding, resampling and Fourier transforms release the interpreter's lock.
    """
    threads = min(torch.get_num_threads(), 16)
    pending: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in batched(items, 8):
            pending.append(pool.submit(list, map(function, chunk)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
