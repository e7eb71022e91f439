"""What the kernel adds to a step of about 20 ms: batching, seeds, checks, logging and the progress display.

A bare PyTorch loop trains a twin of the model, and the two take steps in turns, so that drift cancels.
"""

import itertools
import statistics
import tempfile
from pathlib import Path

import harness
import torch
import torch.nn.functional as F
from torch import nn

import graftwork
from graftwork.model.job import choose_device

ROWS, BATCH, FEATURES, STEPS = 4096, 32, 64, 200


def table():
    features = torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
    return features, features[:, :10].argmax(1)


def network(width):
    layers = [nn.Linear(FEATURES, width), *(nn.Linear(width, width) for _ in range(6))]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU())), nn.Linear(width, 10))


class Classify(graftwork.Task):
    class Settings(graftwork.Settings):
        width: int = graftwork.setting(64, "Of each layer.")

    def read(self, source):
        return (graftwork.Example({"x": x.tolist(), "y": int(y)}) for x, y in zip(*table(), strict=True))

    def build(self):
        return network(self.settings.width)

    def loss(self, model, batch, step):
        return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def bare_loop(width, device, tune):
    """Yields each step's seconds."""
    (features, labels), model = table(), network(width).to(device)
    tune(model)  # the device's faster layers are no part of the kernel's cost
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        for rows in torch.randperm(ROWS).split(BATCH):
            began = harness.clock()
            F.cross_entropy(model(features[rows].to(device)), labels[rows].to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield harness.clock() - began


def width_for(seconds, device, tune):
    width = 512
    for _ in range(3):  # the work grows with the width's square
        took = statistics.median(itertools.islice(bare_loop(width, device, tune), 10, 50))
        width = round(width * (seconds / took) ** 0.5 / 16) * 16
    return width


if __name__ == "__main__":
    args = harness.parser(__doc__).parse_args()
    device = choose_device(args.device)
    with device.session(0, 1, "fp32"):  # as the bare loop will run
        width, turns = width_for(0.02, args.device, device.tune), []
    bare = bare_loop(width, args.device, device.tune)
    harness.observe(lambda e: e.kind == "stepped" and turns.append((harness.clock(), next(bare), harness.clock())))
    settings = {"task.width": width, "train.steps": 10 + STEPS, "train.precision": "fp32", "train.holdout": 0}
    shares, milliseconds = [], []
    for _ in range(args.rounds):
        turns.clear()
        with tempfile.TemporaryDirectory() as out:
            graftwork.train(Classify, Path(__file__), out=out, settings=settings | {"device": args.device})
        ours = sum(now[0] - before[2] for before, now in itertools.pairwise(turns[9:]))
        theirs = sum(seconds for _, seconds, _ in turns[10:])
        shares.append(100 * (ours / theirs - 1))
        milliseconds.append(1000 * theirs / STEPS)
    print(f"\nThe kernel's own cost ({args.device}, {torch.get_num_threads()} threads, {STEPS} steps a round)")
    print(f"  a bare step takes {harness.spread(milliseconds, 1)} ms; graftwork's {harness.spread(shares, 1)}% more")
