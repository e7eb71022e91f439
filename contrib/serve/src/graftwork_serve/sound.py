"""A task's WAV in the formats that OpenAI's clients ask for."""

from __future__ import annotations

import io

import numpy as np
import soundfile
import soxr

MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}
_ENCODINGS = {
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "opus": ("OGG", "OPUS"),
    "flac": ("FLAC", "PCM_16"),
    "pcm": ("RAW", "PCM_16"),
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
    channels, own_rate = soundfile.read(io.BytesIO(wav), dtype="float32", always_2d=True)
    samples = channels.mean(1)
    rates = _RATES.get(format, (own_rate,))
    rate = next((rate for rate in rates if rate >= own_rate), rates[-1])
    if rate != own_rate:
        samples = soxr.resample(samples, own_rate, rate)
    out = io.BytesIO()
    container, subtype = _ENCODINGS[format]
    endian = "LITTLE" if format == "pcm" else "FILE"
    with soundfile.SoundFile(out, "w", rate, 1, subtype, endian, container) as file:
        for start in range(0, len(samples), _FRAMES_AT_ONCE):
            file.write(np.clip(samples[start : start + _FRAMES_AT_ONCE], -1, 1))
    return out.getvalue()
