"""Seconds of work for a second of speech: the `ljspeech` preset, 10 steps, a sentence at a time, with Griffin-Lim.

The weights are untrained, which changes no operation; the sentence is stretched to the length of its recording.
"""

import tempfile

import harness
from matcha_step import DATA

import graftwork

if __name__ == "__main__":
    args = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as out:
        settings = {"train.steps": 0, "train.holdout": 0, "device": args.device}
        run = graftwork.train("matcha", DATA, preset="ljspeech", out=out, settings=settings)
        clips = list(run.dataset(DATA, "train"))[:4]
        scales = [clip["seconds"] / run.predict(clip["text"], {"steps": 1})[0].values["seconds"] for clip in clips]
        factors = []
        for _ in range(args.rounds):
            began = harness.clock()
            said = [run.predict(c["text"], {"length_scale": s})[0] for c, s in zip(clips, scales, strict=True)]
            seconds = sum(output.values["seconds"] for output in said)
            factors.append((harness.clock() - began) / seconds)
    print(f"\nMatcha synthesis of {seconds:.0f} s ({args.device})\n  real-time factor {harness.spread(factors, 3)}")
