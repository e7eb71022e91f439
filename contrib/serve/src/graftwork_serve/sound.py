"""A task's WAV in the formats that OpenAI's clients ask for."""

from __future__ import annotations

import io
import struct
from typing import Self

import numpy as np
import soundfile
import soxr

MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}
_ENCODINGS = {
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "opus": ("OGG", "OPUS"),
    "flac": ("FLAC", "PCM_16"),
    "pcm": ("RAW", "PCM_16"),
    "wav": ("RAW", "PCM_16"),
}
_RATES = {
    "mp3": (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000),
    "opus": (8000, 12000, 16000, 24000, 48000),
    "pcm": (24000,),  # it has no header, so the rate is part of the protocol
}
_FRAMES_AT_ONCE = 2**15


def encode(wav: bytes, format: str) -> bytes:
    if format == "wav":
        return wav
    with Stream(format) as stream:
        stream.add(wav, last=True)
        return stream.written.getvalue()  # with the header as it was finished


class Stream:
    """Several WAVs as one sound, whose bytes can be sent before its end is known."""

    def __init__(self, format: str) -> None:
        self._format, self._sent = format, 0
        self.written = io.BytesIO()
        self._file: soundfile.SoundFile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def add(self, wav: bytes, last: bool = False) -> bytes:
        """The bytes that follow those of the previous call."""
        channels, own_rate = soundfile.read(io.BytesIO(wav), dtype="float32", always_2d=True)
        header = b""
        if self._file is None:
            self._file = self._open(own_rate, is_whole=last)
            self._resampler = soxr.ResampleStream(own_rate, self._file.samplerate, 1)
            header = _endless_wav_header(own_rate) if self._format == "wav" else b""
        samples = channels.mean(1)
        if self._file.samplerate != own_rate:
            samples = self._resampler.resample_chunk(samples, last)
        for start in range(0, len(samples), _FRAMES_AT_ONCE):
            self._file.write(np.clip(samples[start : start + _FRAMES_AT_ONCE], -1, 1))
        if last:
            self._file.close()
        new = bytes(self.written.getbuffer()[self._sent :])
        self._sent += len(new)
        return header + new

    def _open(self, own_rate: int, is_whole: bool) -> soundfile.SoundFile:
        rates = _RATES.get(self._format, (own_rate,))
        rate = next((rate for rate in rates if rate >= own_rate), rates[-1])
        container, subtype = _ENCODINGS[self._format]
        # Without a finished header, players tell an MP3's length from its size and its first frame.
        steady = {"bitrate_mode": "CONSTANT", "compression_level": 0.5} if container == "MP3" and not is_whole else {}
        endian = "LITTLE" if container == "RAW" else "FILE"
        return soundfile.SoundFile(self.written, "w", rate, 1, subtype, endian, container, **steady)


def _endless_wav_header(rate: int) -> bytes:
    """Mono, 16 bits, and the largest sizes, which readers take for "up to the end"."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + layout + b"data\xff\xff\xff\xff"
