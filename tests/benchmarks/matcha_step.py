"""A training step of the `ljspeech` preset on the LJSpeech sample, at our defaults, beside the same model padded.

The peer runs in fp32 on plain torch, with the same clips, optimizer and alignment search.
"""

import harness
import torch
from padded_matcha import Padded, seeded_weights

DATA = harness.SHARED_DATA / "ljspeech-sample"
SETTINGS = {"train.holdout": 0}


def padded(args):
    _, batches = harness.untrained(args, "matcha", args.data, SETTINGS, preset="ljspeech")
    weights = {name: weight.to(args.device).requires_grad_() for name, weight in seeded_weights().items()}
    model = Padded(weights, leaks=True, dropout=0.1)

    def loss(items):
        tokens, mels = ([torch.from_numpy(item[field]) for item in items] for field in ("tokens", "mel"))
        noises, moments = [torch.randn_like(mel) for mel in mels], torch.rand(len(mels), device=args.device)
        return sum(model.losses(tokens, mels, torch.zeros(len(mels), dtype=torch.long), moments, noises).values())

    rate, _ = harness.plain_loop(args, loss, torch.optim.Adam(weights.values(), 1e-4, fused=True), batches, "fp32")
    return rate, f"{harness.padding(batches, lambda item: len(item['mel'])):.0%} of its frames are padding"


def ours(args):
    return harness.train(args, "matcha", args.data, SETTINGS, preset="ljspeech")


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=2, precisions=["auto", "fp32", "bf16"])
    parser.add_argument("--data", default=DATA)
    args = parser.parse_args()
    harness.compare(f"A Matcha step, {args.precision}", "clips/s", {"padded, fp32": padded, "graftwork": ours}, args)
