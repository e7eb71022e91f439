"""A training step of the default Matcha-TTS on the LJSpeech sample: packed, beside the same model padded.

Both sides get the same weights, clips, optimizer, precision, alignment search and device set-up.
"""

import tempfile
import time
from pathlib import Path

import harness
import torch
from padded_matcha import Padded, seeded_weights
from torch import nn

import graftwork
from graftwork import Assets, Source, pack
from graftwork.engine.job import choose_device
from graftwork_matcha.model import Batch, Draws
from graftwork_matcha.presets import LJSPEECH
from graftwork_matcha.task import Matcha
from graftwork_matcha.upstream import convert_weights


def load(args, folder):
    settings = graftwork.resolve_settings("matcha")["task"]
    task = Matcha(Matcha.Settings(**{k: v for k, v in settings.items() if k != "name"}), Assets(Path(folder)), None)
    examples = list(task.read(Source(harness.SHARED_DATA / "ljspeech-sample")))[: args.clips]
    task.fit(examples)
    items = list(task.prepare(examples))
    return task, *([torch.from_numpy(item[field]) for item in items] for field in ("tokens", "mel"))


def padded(args, task, device, tokens, mels):
    weights = {name: weight.to(args.device).requires_grad_() for name, weight in seeded_weights().items()}
    drop = nn.Dropout()
    device.tune(drop)

    def dropped(x, p):
        drop.p = p
        return drop(x)

    model, speakers = Padded(weights, leaks=True, dropout=0.1, drop=dropped), torch.zeros(len(mels), dtype=torch.long)

    def loss():
        noises, moments = [torch.randn_like(mel) for mel in mels], torch.rand(len(mels), device=args.device)
        return sum(model.losses(tokens, mels, speakers, moments, noises).values())

    return list(weights.values()), loss


def packed(args, task, device, tokens, mels):
    model = task.build()
    model.load_state_dict(convert_weights(seeded_weights()))
    device.tune(model.to(args.device))

    def loss():
        speakers = torch.zeros(len(mels), dtype=torch.long)
        batch = Batch(*(part.to(args.device) for part in (*pack(tokens), *pack(mels), speakers)))
        moments = torch.rand(len(mels), device=args.device)
        sums = model.losses(batch, Draws([range(len(mel)) for mel in mels], moments, torch.randn_like(batch.mels)))
        return sum(sums[name] / count for name, count in task.counts(batch).items())

    return list(model.parameters()), loss


def side(make):
    def measure(args):
        device = choose_device(args.device)
        with tempfile.TemporaryDirectory() as folder, device.session(0, 1):
            task, tokens, mels = load(args, folder)
            parameters, loss = make(args, task, device, tokens, mels)
            optimizer, seconds = torch.optim.Adam(parameters, LJSPEECH["optimizer.lr"], fused=True), []
            for _ in range(1 + args.steps):  # the first warms up
                started = time.perf_counter()
                with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
                    value = loss()
                value.backward()
                nn.utils.clip_grad_norm_(parameters, LJSPEECH["train.clip_norm"]).item()
                optimizer.step()
                optimizer.zero_grad()
                seconds.append(time.perf_counter() - started)
        shares = [1 - sum(map(len, rows)) / len(rows) / max(map(len, rows)) for rows in (mels, tokens)]
        note = f"padding: {shares[0]:.0%} of frames, {shares[1]:.0%} of tokens" * (make is padded)
        return len(mels) * args.steps / sum(seconds[1:]), note

    return measure


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--clips", type=int, default=32, help="the batch: the sample's first clips")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    args = parser.parse_args()
    sides = {"padded": side(padded), "packed": side(packed)}
    harness.compare(f"Matcha-TTS step, {args.clips} clips, {args.precision}", "clips/s", sides, args)
