"""Have a run of any speech task say sentences that it never saw, and count Whisper-base's word errors.

With --exports, a Matcha run also says them in Piper and in sherpa-onnx. The judge is shared/tools/judge_sentences.py.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np
import soundfile

import graftwork

JUDGE = harness.SHARED_DATA.parent / "tools" / "judge_sentences.py"


def by_piper(run, folder, options):
    from piper import PiperVoice

    run.export("piper", folder / "piper", options)
    voice = PiperVoice.load(folder / "piper/piper.onnx")
    rate = voice.config.sample_rate
    return lambda text: (np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)]), rate)


def by_sherpa(run, folder, options):
    import sherpa_onnx as sherpa

    run.export("sherpa-onnx", folder / "sherpa", options)
    files = {"model": "sherpa.onnx", "tokens": "tokens.txt", "lexicon": "lexicon.txt"}
    model = sherpa.OfflineTtsVitsModelConfig(**{name: str(folder / "sherpa" / file) for name, file in files.items()})
    voice = sherpa.OfflineTts(sherpa.OfflineTtsConfig(sherpa.OfflineTtsModelConfig(model)))
    return lambda text: (voice.generate(text).samples, voice.sample_rate)


def judge(name, rows, folder):
    done = subprocess.run([sys.executable, JUDGE, rows, folder], capture_output=True, text=True, check=True)
    print(f"{name:<12} {done.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--rows", type=Path, default=harness.SHARED_DATA / "sentences/unseen.jsonl")
    parser.add_argument("--exports", nargs="*", metavar="KEY=VALUE", help="with any options of export")
    args = parser.parse_args()
    run, rows = graftwork.load(args.run), list(map(json.loads, args.rows.read_text("utf-8").splitlines()))
    (said := args.out / "predict").mkdir(parents=True)
    for row, output in zip(rows, run.predict(rows), strict=True):
        (said / f"{row['id']}.wav").write_bytes(output.files[".wav"])
    judge("predict", args.rows, said)
    for name, load in {} if args.exports is None else {"Piper": by_piper, "sherpa-onnx": by_sherpa}.items():
        speak = load(run, args.out, args.exports)
        (said := args.out / f"said-by-{name}").mkdir()
        for row in rows:
            soundfile.write(said / f"{row['id']}.wav", *speak(row["text"]))
        judge(name, args.rows, said)
