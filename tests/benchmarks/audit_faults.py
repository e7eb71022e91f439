"""Plant ten faults in 80 clips of a real speaker, and count what `graftwork audit` names."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np
import soundfile


def plant(corpus, stranger, out, seed):
    """Returns the faults by file name. `stranger` is another speaker's clip, with its text."""
    generator = random.Random(seed)
    rows = generator.sample([line.split("|") for line in corpus.read_text("utf-8").splitlines()], 80)
    faults, lines = {}, []
    for number, (name, text) in enumerate(rows):
        samples, rate = soundfile.read(corpus.parent / name)
        fault = FAULTS[number] if number < len(FAULTS) else None
        if fault == "swapped text":
            text = rows[-1][1]
        elif fault == "three words missing":
            text = " ".join(text.split()[:-3])
        elif fault == "first words missing":
            text = " ".join(text.split()[3:])
        elif fault == "cut half a second early":
            last_word_ends = np.flatnonzero(np.abs(samples) > 0.05 * np.abs(samples).max())[-1]
            samples = samples[: last_word_ends - rate // 2]
        elif fault == "cut in half":
            samples = samples[: len(samples) // 2]
        elif fault == "clipping":
            samples = (4 * samples / np.abs(samples).max()).clip(-1, 1)
        elif fault == "long silence":
            samples = np.concatenate([samples, np.zeros(3 * rate)])
        elif fault in ("noise at 10 dB", "noise at 0 dB"):
            level = samples.std() * 10 ** (-int(fault.split()[2]) / 20)
            samples = samples + np.random.default_rng(seed).normal(0, level, len(samples))
        elif fault == "another speaker":
            (samples, rate), text = soundfile.read(stranger[0]), stranger[1]
        soundfile.write(out / f"{number}.wav", samples / max(1, np.abs(samples).max()), rate)
        lines.append(f"{number}.wav|{text}\n")
        faults[f"{number}.wav"] = fault
    (out / "list.txt").write_text("".join(lines), "utf-8")
    return faults


FAULTS = [
    "swapped text",
    "three words missing",
    "first words missing",
    "cut half a second early",
    "cut in half",
    "clipping",
    "long silence",
    "noise at 10 dB",
    "noise at 0 dB",
    "another speaker",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--corpus", type=Path, default=harness.SHARED_DATA / "kathleen/train.txt", help="path|text")
    parser.add_argument("--stranger", nargs=2, metavar=("CLIP", "TEXT"), help="default: one of LJ Speech")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sample = harness.SHARED_DATA / "ljspeech-sample"
    name, _, text = (sample / "metadata.csv").read_text("utf-8").splitlines()[3].split("|")
    args.out.mkdir(parents=True)
    faults = plant(args.corpus, args.stranger or (sample / f"wavs/{name}.wav", text), args.out, args.seed)
    command = [sys.executable, "-m", "graftwork", "audit", "--data", args.out / "list.txt", "--json"]
    began = harness.clock()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    flagged = {Path(each["audio"]).name: each for each in json.loads(printed)}
    for name, fault in faults.items():
        if fault or name in flagged:
            found = flagged.get(name, {"reasons": "missed", "details": ""})
            print(f"{fault or 'good':<24} {found['reasons']} {found['details']}")
    named = sum(bool(faults[name]) for name in flagged)
    print(f"{named} of 10 faults and {len(flagged) - named} good clips, in {harness.clock() - began:.0f} s")
