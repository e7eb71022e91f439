"""Converts a task's WAV to the audio formats that OpenAI's clients ask for."""

from __future__ import annotations

import io
import struct
from contextlib import closing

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
_SAMPLE_RATES = {
    "mp3": (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000),
    "opus": (8000, 12000, 16000, 24000, 48000),
    "pcm": (24000,),  # it has no header, so the protocol fixes the sample rate
}
_FRAMES_AT_ONCE = 2**15


def encode(wav: bytes, format: str) -> bytes:
    if format == "wav":
        return wav
    with closing(Encoder(format, wav, is_streamed=False)) as encoder:
        encoder.add(wav, last=True)
        return encoder.written.getvalue()  # finishing the file has updated its header


class Encoder:
    """Joins several WAVs into one mono file, whose bytes can be sent before its end is known."""

    def __init__(self, format: str, first_wav: bytes, is_streamed: bool) -> None:
        self._input_rate = soundfile.info(io.BytesIO(first_wav)).samplerate
        rates = _SAMPLE_RATES.get(format, [self._input_rate])
        rate = next((rate for rate in rates if rate >= self._input_rate), rates[-1])
        self._resampler = soxr.ResampleStream(self._input_rate, rate, 1)
        self._header = _streaming_wav_header(rate) if format == "wav" else b""
        self._sent = 0

        container, subtype = _ENCODINGS[format]
        # Without a finished header, players estimate an MP3's length from its size and its first frame's bit rate.
        options = {"bitrate_mode": "CONSTANT", "compression_level": 0.5} if format == "mp3" and is_streamed else {}
        endian = "LITTLE" if container == "RAW" else "FILE"
        self.written = io.BytesIO()
        self._file = soundfile.SoundFile(self.written, "w", rate, 1, subtype, endian, container, **options)

    def close(self) -> None:
        self._file.close()

    def add(self, wav: bytes, last: bool) -> bytes:
        """Encode `wav`, and return the bytes that are new since the previous call."""
        samples = soundfile.read(io.BytesIO(wav), dtype="float32", always_2d=True)[0].mean(1)
        if self._file.samplerate != self._input_rate:
            samples = self._resampler.resample_chunk(samples, last)
        for start in range(0, len(samples), _FRAMES_AT_ONCE):
            self._file.write(np.clip(samples[start : start + _FRAMES_AT_ONCE], -1, 1))
        if last:
            self.close()
        new = self._header + self.written.getbuffer()[self._sent :]
        self._header, self._sent = b"", self.written.getbuffer().nbytes
        return new


def _streaming_wav_header(rate: int) -> bytes:
    """A header for 16-bit mono with the largest possible sizes, which readers take to mean "until the end"."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + layout + b"data\xff\xff\xff\xff"
