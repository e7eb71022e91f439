"""Have a run of any speech task say sentences that it never saw, and have models judge them.

With --exports, a Matcha run also says them in Piper and in sherpa-onnx. The judges are judge_sentences.py and
judge_voice.py in shared/tools; the second runs if --speaker is given.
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

TOOLS = harness.SHARED_DATA.parent / "tools"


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


def verdict(tool, *arguments):
    done = subprocess.run([sys.executable, TOOLS / tool, *arguments], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1]


def judge(name, args, folder):
    sound = verdict("judge_voice.py", folder, args.speaker) if args.speaker else ""
    print(f"{name:<12} {verdict('judge_sentences.py', args.rows, folder)}  {sound}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--rows", type=Path, default=harness.SHARED_DATA / "sentences/unseen.jsonl")
    parser.add_argument("--exports", nargs="*", metavar="KEY=VALUE", help="with any options of export")
    parser.add_argument("--speaker", type=Path, help="a folder of the speaker's recordings")
    args = parser.parse_args()
    run, rows = graftwork.load(args.run), list(map(json.loads, args.rows.read_text("utf-8").splitlines()))
    (said := args.out / "predict").mkdir(parents=True)
    for row, output in zip(rows, run.predict(rows), strict=True):
        (said / f"{row['id']}.wav").write_bytes(output.files[".wav"])
    judge("predict", args, said)
    for name, load in {} if args.exports is None else {"Piper": by_piper, "sherpa-onnx": by_sherpa}.items():
        speak = load(run, args.out, args.exports)
        (said := args.out / f"said-by-{name}").mkdir()
        for row in rows:
            soundfile.write(said / f"{row['id']}.wav", *speak(row["text"]))
        judge(name, args, said)
