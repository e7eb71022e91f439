"""Text to sound on one core, a sentence at a time, beside Piper's en_US-ljspeech-medium. Both give 22,050 Hz.

Our voice speaks through `predict`, and in Piper after an export.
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


def in_piper(graph, config=None):
    import onnxruntime
    from piper import PiperVoice

    voice, options = PiperVoice.load(graph, config), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice.session = onnxruntime.InferenceSession(graph, options)

    def speak(text):
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in voice.synthesize(text))

    return speed(speak, [row[2] for row in rows()])


def piper(args):
    from huggingface_hub import hf_hub_download

    return in_piper(*(hf_hub_download(PIPER[0], PIPER[1] + end) for end in ("", ".json")))


def our_voice(args):
    if args.run:
        return graftwork.load(args.run, device=args.device)
    # Long enough to learn the pace of speech, which is all that the speed depends on.
    settings = {"train.steps": 100, "train.holdout": 0, "task.front_end": "phonemes", "device": args.device}
    return graftwork.train("matcha", DATA, preset="small", out=args.folder / "run", settings=settings)


def exported(args):
    our_voice(args).export("piper", args.folder / "voice")
    return in_piper(args.folder / "voice/voice.onnx")


def predicted(args):
    run = our_voice(args)
    torch.set_num_threads(1)
    return speed(lambda text: run.predict(text)[0].values["seconds"], [row[2] for row in rows()])


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--run", help="a trained voice; by default, a small one is trained briefly")
    args = parser.parse_args()
    sides = {"Piper's voice": piper, "ours in Piper": exported} if args.device == "cpu" else {}
    harness.compare("Matcha, text to sound", "s of speech/s", sides | {"graftwork predict": predicted}, args)
