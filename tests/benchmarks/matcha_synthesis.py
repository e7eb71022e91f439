"""Text to sound on one core, a sentence at a time, beside Piper's en_US-ljspeech-medium. Both give 22,050 Hz.

The weights are untrained, which changes no operation; each sentence is stretched to its recording.
"""

import harness
import torch
from matcha_step import DATA

import graftwork

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXTS = slice(8)


def speed(speak, texts):
    """`speak(text)` gives the seconds that it has said."""
    speak(texts[0])
    began = harness.clock()
    rate = sum(map(speak, texts)) / (harness.clock() - began)
    return rate, f"real-time factor {1 / rate:.3f}"


def rows():
    return [line.split("|") for line in (DATA / "metadata.csv").read_text("utf-8").splitlines()[TEXTS]]


def piper(args):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    graph, config = (hf_hub_download(PIPER[0], PIPER[1] + end) for end in ("", ".json"))
    voice, options = PiperVoice.load(graph, config), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice.session = onnxruntime.InferenceSession(graph, options)

    def speak(text):
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in voice.synthesize(text))

    return speed(speak, [row[2] for row in rows()])


def ours(args):
    import soundfile

    torch.set_num_threads(1)
    settings = {"train.steps": 0, "train.holdout": 0, "task.front_end": "phonemes", "device": args.device}
    run = graftwork.train("matcha", DATA, preset=args.preset, out=args.folder / "run", settings=settings)

    def speak(text):
        return run.predict(text, {"length_scale": scales.get(text, 1)})[0].values["seconds"]

    scales = {}
    for name, _, text in rows():
        scales[text] = min(5, soundfile.info(DATA / "wavs" / f"{name}.wav").duration / speak(text))
    return speed(speak, list(scales))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--preset", default="small")
    args = parser.parse_args()
    sides = {"Piper": piper} if args.device == "cpu" else {}
    harness.compare(f"Matcha's {args.preset}, text to sound", "s of speech/s", sides | {"graftwork": ours}, args)
