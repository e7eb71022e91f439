"""How well `graftwork cut` does on the LJSpeech sample, joined into one noisy MP3 with uneven pauses.

It is given the transcript in one piece. Kept words are those of the transcript that reach a clip. Word errors are
those of another Whisper, which hears each clip alone, against the clip's text.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import jiwer
import numpy as np
import soundfile
import torch
from transformers import WhisperTokenizer

from graftwork_audio.judging.transcribing import Transcriber

SAMPLE = harness.SHARED_DATA / "ljspeech-sample"


def write_recording(folder, args):
    """Returns the transcript."""
    random, parts = np.random.default_rng(args.seed), []
    rows = [line.split("|") for line in (SAMPLE / "metadata.csv").read_text(encoding="utf-8").splitlines()]
    for name, *_ in rows:
        samples, rate = soundfile.read(SAMPLE / "wavs" / f"{name}.wav")
        parts += [samples, np.zeros(round(rate * np.exp(random.uniform(np.log(0.1), np.log(2.5)))))]
    noise = np.concatenate(parts[::2]).std() / 10 ** (args.snr / 20)
    sound = np.concatenate(parts)
    soundfile.write(folder / "book.mp3", sound + random.normal(0, noise, len(sound)), rate)
    (folder / "book.txt").write_text(text := " ".join(row[2] for row in rows), encoding="utf-8")
    return text


def main():
    arguments = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to graftwork cut.")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--snr", type=float, default=20, help="of speech over white noise, in dB")
    arguments.add_argument("--judge", default="openai/whisper-base")
    arguments.add_argument("--keep", type=Path, help="a folder for the recording and the corpus")
    args, for_cut = arguments.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        (folder := args.keep or Path(name)).mkdir(exist_ok=True)
        text, began = write_recording(folder, args), time.perf_counter()
        command = [sys.executable, "-m", "graftwork", "cut", folder / "book.mp3", "--out", folder / "corpus"]
        subprocess.run([*command, *for_cut], check=True)
        seconds = time.perf_counter() - began
        rows = [json.loads(line) for line in (folder / "corpus/metadata.jsonl").read_text("utf-8").splitlines()]
        waves, rates = zip(*(soundfile.read(folder / "corpus" / row["audio"]) for row in rows), strict=True)
        length = soundfile.info(folder / "book.mp3").duration
    heard = Transcriber(args.judge).transcribe([torch.from_numpy(wave) for wave in waves], rates[0], "en")
    plain = WhisperTokenizer.from_pretrained(args.judge).normalize
    kept = jiwer.process_words(text, " ".join(row["text"] for row in rows)).hits / len(text.split())
    errors = jiwer.wer([plain(row["text"]) for row in rows], [plain(each) for each in heard])
    print(f"{len(rows)} clips; words kept {kept:.1%}; word errors {errors:.1%}; {seconds:.0f} s for {length:.0f} s")


if __name__ == "__main__":
    main()
