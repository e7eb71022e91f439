"""A small corpus for demos, spoken by espeak-ng."""

from __future__ import annotations

import itertools
from pathlib import Path

import soxr

from graftwork_audio.espeak_library import SAMPLE_RATE, Synthesizer
from graftwork_audio.waves import wav_bytes

__all__ = ["VOICES", "WORDS", "demo_corpus"]

WORDS = ("red", "green", "blue", "yellow", "black", "white")
VOICES = {"low": "en-us+m3", "high": "en-us+f3"}
_RATE = 8000


def demo_corpus(folder: Path) -> Path:
    """Write each of `WORDS` in each of `VOICES` at five speeds; return the `path|speaker|text` list."""
    synthesizer = Synthesizer()
    (folder / "wavs").mkdir(parents=True, exist_ok=True)
    lines = []
    for word, speaker, speed in itertools.product(WORDS, VOICES, range(130, 171, 10)):
        name = f"wavs/{word}-{speaker}-{speed}.wav"
        samples = soxr.resample(synthesizer.speak(word, VOICES[speaker], speed), SAMPLE_RATE, _RATE)
        (folder / name).write_bytes(wav_bytes(samples, _RATE))
        lines.append(f"{name}|{speaker}|{word}\n")
    listing = folder / "corpus.txt"
    listing.write_text("".join(lines), encoding="utf-8")
    return listing
