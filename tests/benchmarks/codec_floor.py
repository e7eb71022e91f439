"""The best that a token model could do: the last 40 recordings of its corpus through its codec."""

import argparse
import json
from pathlib import Path

import soundfile
from sentences import judge

import graftwork
from graftwork_audio.corpus import read_corpus
from graftwork_audio.waves import load_audio

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--speaker", type=Path, help="a folder of the speaker's recordings")
    args = parser.parse_args()
    run = graftwork.load(args.run)
    codec, source = run.task.codec, graftwork.Source(run.manifest()["data"]["path"])
    clips = [example.values for example in read_corpus(source, run.task.settings)][-40:]
    args.out.mkdir(parents=True)
    for number, clip in enumerate(clips):
        heard = codec.decode(codec.encode(load_audio(clip["audio"], codec.sample_rate)))
        soundfile.write(args.out / f"{number}.wav", heard, codec.sample_rate)
    args.rows = args.out / "rows.jsonl"
    args.rows.write_text("".join(json.dumps({"id": n, "text": c["text"]}) + "\n" for n, c in enumerate(clips)), "utf-8")
    judge("codec", args, args.out)
