"""Sound as mono float32 samples in [-1, 1]: from files, to files, and many clips at once."""

from __future__ import annotations

import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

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
_SILENCE = 2e-4  # from peak to peak: the dither of a 16-bit file
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe declares at least this many bytes


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray
    rate: int
    channels: int


def decode(path: str | os.PathLike[str]) -> Recording:
    """A usable clip at its own rate, mixed down; or a `UserError` that names the file and says why not."""
    if not os.path.isfile(path):
        raise UserError(f"there is no audio file {path}. Check the path.")
    try:
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            rate, channels, log = file.samplerate, file.channels, file.extra_info
            if not MIN_RATE <= rate <= MAX_RATE or channels > MAX_CHANNELS:
                raise UserError(
                    f"{path} has {channels} channels at {rate} Hz. "
                    f"Convert it to at most {MAX_CHANNELS} channels at {MIN_RATE} to {MAX_RATE} Hz."
                )
            if file.frames > MAX_SECONDS * rate:
                raise UserError(f"{path} is longer than {MAX_SECONDS} seconds. Cut it into sentences.")
            samples = file.read(dtype="float32", always_2d=True).mean(1)
    except (soundfile.SoundFileError, TypeError, ValueError) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise UserError(f"{path} cannot be decoded ({cause}). Convert it to WAV, FLAC, MP3 or Ogg.") from error

    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if sizes and int(sizes[2]) * 1.01 < int(sizes[1]) < _UNKNOWN_SIZE:
        raise UserError(f"{path} is cut short: it holds {sizes[2]} of {sizes[1]} bytes. Copy it again.")
    if len(samples) < MIN_SECONDS * rate:
        raise UserError(f"{path} is too short for speech ({len(samples) / rate:.3f} seconds). Remove it.")
    if not np.abs(samples).max() < 16:  # also NaN. Float files may overshoot 1, but not by this much.
        raise UserError(f"{path} has samples far outside -1 to 1, or not finite. Export it again.")
    if np.ptp(samples) < _SILENCE:
        raise UserError(f"{path} is silent{' once its channels are mixed' * (channels > 1)}. Replace or remove it.")
    return Recording(samples, rate, channels)


def load_audio(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """The clip in mono at `rate`. A missing, undecodable, silent, very short or overlong one is a `UserError`."""
    recording = decode(path)
    if recording.rate == rate:
        return recording.samples
    return np.asarray(soxr.resample(recording.samples, recording.rate, rate))


def wav_bytes(samples: np.ndarray | torch.Tensor, rate: int) -> bytes:
    """A 16-bit WAV file. Sound that would clip is turned down instead."""
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().float().cpu().numpy()
    samples = np.nan_to_num(samples, posinf=0, neginf=0)
    file = io.BytesIO()
    soundfile.write(file, samples / np.abs(samples).max(initial=1), rate, "PCM_16", format="WAV")
    return file.getvalue()


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on as many threads as torch uses, in order, reading only a little ahead.

    Decoding, resampling and Fourier transforms release the interpreter's lock.
    """
    threads, remaining = min(torch.get_num_threads(), 16), iter(items)
    pending: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(remaining, 8)):
            pending.append(pool.submit(list, map(function, chunk)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
