"""Have a run of any speech task say the 60 pairs of digit and speaker, and see whether they are recognised.

The clips go to OUT/DIGIT_SPEAKER.wav. The classifiers are fitted on the real training clips, with features that
share no code with the plugins; their accuracy on the real test clips is printed beside the run's.
"""

import argparse
import io
import itertools
from pathlib import Path

import numpy as np
import soundfile
import soxr
from harness import SHARED_DATA
from scipy import fft, signal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import graftwork

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RATE, WINDOW, SEGMENTS = 8000, 200, 8


def features(file):
    """Cepstra of the spoken part, without its loudness: their means over equal segments, and their spread."""
    samples, rate = soundfile.read(file)
    samples = soxr.resample(np.pad(samples, (0, rate // 8)), rate, RATE)
    hertz, _, power = signal.spectrogram(samples, RATE, "hann", WINDOW, WINDOW - 80, 256)
    warped = np.log1p(hertz / 700)
    centres, spacing = np.linspace(0, warped[-1], 28, retstep=True)
    bands = (1 - np.abs(warped - centres[1:-1, None]) / spacing).clip(min=0) @ power + 1e-20
    energy = bands.sum(0)
    first, *_, last = np.repeat(np.flatnonzero(energy >= energy.max() / 1000), 2)
    cepstra = fft.dct(np.log(bands[:, first : last + 1] / energy.max() + 1e-7), axis=0, norm="ortho")[:16]
    segments = [part.mean(1) for part in np.array_split(cepstra.repeat(SEGMENTS, 1), SEGMENTS, 1)]
    return np.concatenate([*segments, cepstra.std(1)])


def real(name):
    rows = [line.split("|") for line in (SHARED_DATA / "digits" / name).read_text().splitlines()]
    paths, speakers, words = zip(*rows, strict=True)
    return np.stack([features(SHARED_DATA / "digits" / path) for path in paths]), {"digit": words, "speaker": speakers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("options", nargs="*", help="KEY=VALUE, as for graftwork predict")
    parser.add_argument("--checkpoint", default="best")
    args = parser.parse_intermixed_args()

    (train, train_labels), (test, test_labels) = real("train.txt"), real("test.txt")
    pairs = list(itertools.product(WORDS, sorted(set(train_labels["speaker"]))))
    run = graftwork.load(args.run, checkpoint=args.checkpoint)
    outputs = run.predict([{"text": word, "speaker": speaker} for word, speaker in pairs], args.options)
    args.out.mkdir(parents=True, exist_ok=True)
    for (word, speaker), output in zip(pairs, outputs, strict=True):
        (args.out / f"{WORDS.index(word)}_{speaker}.wav").write_bytes(output.files[".wav"])
    said = np.stack([features(io.BytesIO(output.files[".wav"])) for output in outputs])

    print(f"{args.run} at step {run.step}; clips in {args.out}")
    for kind, labels in zip(train_labels, zip(*pairs, strict=True), strict=True):
        classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.3, max_iter=1000))
        classifier.fit(train, train_labels[kind])
        right = classifier.predict(said) == labels
        chances = classifier.predict_proba(said)[classifier.classes_ == np.array(labels)[:, None]]
        print(
            f"  {kind:<8}{right.mean():.2f} ({right.sum()}/{len(right)}), mean probability {chances.mean():.3f}; "
            f"real test clips {classifier.score(test, test_labels[kind]):.2f}"
        )


if __name__ == "__main__":
    main()
