"""A small corpus for demos, spoken by espeak-ng."""

from __future__ import annotations

import itertools
import shutil
import subprocess
from pathlib import Path

from graftwork import UserError, track
from graftwork_audio.waves import in_parallel, load_audio, wav_bytes

__all__ = ["VOICES", "WORDS", "demo_corpus"]

INSTALL_ESPEAK = (
    "Install it with `apt install espeak-ng` (Debian, Ubuntu), `brew install espeak-ng` (macOS) "
    "or `winget install eSpeak-NG.eSpeak-NG` (Windows)."
)
WORDS = ("red", "green", "blue", "yellow", "black", "white")
VOICES = {"low": "en-us+m3", "high": "en-us+f3"}
_RATE = 8000


def demo_corpus(folder: Path) -> Path:
    """Write each of `WORDS` in each of `VOICES` at five speeds; return the `path|speaker|text` list."""
    program = shutil.which("espeak-ng")
    if program is None:
        raise UserError(f"The demo's recordings are made by espeak-ng, which is not on the PATH. {INSTALL_ESPEAK}")
    (folder / "wavs").mkdir(parents=True, exist_ok=True)

    def record(take: tuple[str, str, int]) -> str:
        word, speaker, speed = take
        path = (folder / "wavs" / f"{word}-{speaker}-{speed}.wav").absolute()
        command = [program, "-z", "-v", VOICES[speaker], "-s", str(speed), "-w", str(path), word]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not path.exists():
            raise UserError(f"espeak-ng does not work ({done.stderr.strip()[:200]}). {INSTALL_ESPEAK}")
        path.write_bytes(wav_bytes(load_audio(path, _RATE), _RATE))
        return f"wavs/{path.name}|{speaker}|{word}\n"

    takes = list(itertools.product(WORDS, VOICES, range(130, 171, 10)))
    listing = folder / "corpus.txt"
    listing.write_text("".join(track(in_parallel(record, takes), "Recording", len(takes))), encoding="utf-8")
    return listing
