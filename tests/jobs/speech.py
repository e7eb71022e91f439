"""A tiny speech corpus that needs no program: each letter is a tone, and each speaker has a pitch."""

import random

import numpy as np
import soundfile

RATE = 8000
PITCHES = {"ann": 1.0, "bob": 0.7}


def say(text, pitch=1.0, rate=RATE, seed=0):
    """80 ms a letter, over a little noise."""
    time = np.arange(round(0.08 * rate)) / rate
    tones = [np.sin(2 * np.pi * pitch * (300 + 250 * (ord(letter) % 8)) * time) for letter in text]
    samples = 0.3 * np.concatenate(tones)
    return (samples + np.random.RandomState(seed).normal(0, 0.003, len(samples))).astype(np.float32)


def write_corpus(folder, count=20, speakers=PITCHES, letters="abcde", rate=RATE):
    """Writes wavs/ and a `path|speaker|text` list (`path|text` with no speakers), and returns the list."""
    (folder / "wavs").mkdir(parents=True, exist_ok=True)
    rng, voices, lines = random.Random(0), list(speakers.items()) or [("", 1.0)], []
    for number in range(count):
        name, pitch = voices[number % len(voices)]
        text = "".join(rng.choices(letters, k=rng.randint(3, 7)))
        soundfile.write(folder / "wavs" / f"{number}.wav", say(text, pitch, rate, number), rate)
        lines.append("|".join(filter(None, [f"wavs/{number}.wav", name, text])) + "\n")
    (folder / "list.txt").write_text("".join(lines), encoding="utf-8")
    return folder / "list.txt"
