"""Small tasks that exercise the kernel. Also a plugin file: `graftwork --plugin tests/toy.py`."""

import json
import os
import random
import signal
import time

import torch
import torch.nn.functional as F
from torch import nn

import graftwork
from graftwork import Example, Output, Problem, Sample, Sum, setting


def write_words(path, count=43, seed=0, letters="abcdefgh"):
    """Words of uneven length, each labelled with its share of the letter a."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(3, 12))) for _ in range(count)]
    path.write_text("".join(json.dumps({"text": w, "share": w.count("a") / len(w)}) + "\n" for w in words))
    return path


class ToySettings(graftwork.Settings):
    width: int = setting(16, "Width of the model.", architecture=True, ge=1)
    dropout: float = setting(0.1, "Dropout.", ge=0, lt=1)
    noise: float = setting(0.01, "Noise on the target, drawn per example.")
    penalty: float = setting(1e-3, "Cost of the head's squared weights.")
    note: str | None = setting(None, "Any text.")
    tags: list[str] = setting([], "Any texts.")


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.dropout = dropout
        self.norm, self.qkv, self.drop = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Dropout(dropout)

    def forward(self, states, packing):
        q, k, v = self.qkv(self.norm(states)).unflatten(1, (3, 2, -1)).unbind(1)
        attended = graftwork.attention(q, k, v, packing, causal=True, dropout=self.dropout * self.training)
        return states + self.drop(attended.flatten(1))


class Net(nn.Module):
    def __init__(self, letters, width, dropout):
        super().__init__()
        self.embed = nn.Embedding(letters, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(2))
        self.spell, self.head = nn.Linear(width, letters, bias=False), nn.Linear(width, 1)
        self.spell.weight = self.embed.weight

    def forward(self, ids, packing):
        states = self.embed(ids)
        for block in self.blocks:
            states = block(states, packing)
        return states


def misbehave(step):
    """TOY_FAULT=KIND:STEP[:RANK] makes a step go wrong, as only a real process can."""
    kind, at, rank = (os.environ.get("TOY_FAULT", "none:0") + ":0").split(":")[:3]
    if kind == "slow":
        time.sleep(float(at))
    elif step.number == int(at) and int(rank) == (
        torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    ):
        if kind == "hang":
            time.sleep(600)
        if kind == "raise":
            raise ValueError("the toy broke")
        if kind.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, kind))


class Toy(graftwork.Task):
    """A mean over examples, a mean over letters, a penalty, tied weights and a vocabulary that grows."""

    Settings = ToySettings
    defaults = {"train.batch_size": 8, "train.log_every": 1, "optimizer.lr": 1e-2, "train.precision": "fp32"}
    adapter_defaults = {"optimizer.lr": 2e-2}
    presets = {
        "slow": {"optimizer.lr": 1e-5},
        "wide": {"task.width": 32, "train.epochs": 2, "optimizer.betas": [0.8, 0.9]},
    }

    def read(self, source):
        for row in source.records(known=["text", "share"]):
            if not row.text("text"):
                source.reject(row.place, "the text is empty. Fill it in.")
            else:
                yield Example({"text": row.text("text"), "share": float(row["share"])}, row.place)

    def fit(self, examples):
        known = self.assets.get("letters", [])
        self.assets["letters"] = known + sorted({c for e in examples for c in e.values["text"]} - set(known) - {"!"})

    def prepare(self, examples):
        letters = self.assets["letters"]
        for example in examples:
            if unknown := set(example.values["text"]) - set(letters):
                yield Problem(example.place, f"unknown letters {sorted(unknown)}. Remove them.")
            else:
                yield {"ids": [letters.index(c) for c in example.values["text"]], "share": example.values["share"]}

    def build(self):
        return Net(len(self.assets["letters"]), self.settings.width, self.settings.dropout)

    def collate(self, items, dataset):
        return *graftwork.pack([item["ids"] for item in items]), torch.tensor([i["share"] for i in items]).float()

    def counts(self, batch):
        return {"letters": len(batch[0])}

    def loss(self, model, batch, step):
        misbehave(step)
        ids, packing, share = batch
        noise = torch.stack([torch.randn((), generator=generator) for generator in step.generators()]).to(share)
        states = model(ids, packing)
        error = model.head(packing.mean(states))[:, 0] - share - self.settings.noise * noise
        return {
            "error": error.square(),
            "letters": Sum(F.cross_entropy(model.spell(states), ids, reduction="sum"), 0.5),
        }

    def penalty(self, model):
        return self.settings.penalty * model.head.weight.square().sum()

    def predict(self, model, rows, options):
        letters, device = self.assets["letters"], model.head.bias.device
        ids, packing = graftwork.pack(
            [torch.tensor([letters.index(c) for c in r.text("text")]).to(device) for r in rows]
        )
        return [Output({"share": share}) for share in model.head(packing.mean(model(ids, packing)))[:, 0].tolist()]

    @classmethod
    def sample(cls, folder):
        return Sample(
            write_words(folder / "words.jsonl"), settings={"train.epochs": 3}, rows=[{"text": "abba"}, {"text": "bc"}]
        )


class Pairs(Toy):
    """A coupled loss: a word must find its own reversal among the batch's, after an epoch's own shift."""

    coupled = True

    def before_epoch(self, model, dataset, context):
        return {"shift": model.embed.weight.mean(0) * 0.1}

    def collate(self, items, dataset):
        words, indices = [torch.tensor(item["ids"]) for item in items], torch.tensor([item.index for item in items])
        return words, indices, dataset.shared.get("shift", torch.zeros(()))

    def counts(self, batch):
        return {}

    def loss(self, model, batch, step):
        def encode(words):
            ids, packing = graftwork.pack(words)
            return packing.mean(model(ids, packing))

        words, indices, shift = batch
        queries = step.chunked(encode, words) + shift
        keys = step.gather(step.chunked(encode, [word.flip(0) for word in words]))
        own = indices[:, None] == step.gather(indices)[None]
        return -((queries @ keys.T / 4).log_softmax(1) * own).sum(1) + model.head(queries)[:, 0].square()


def offering(kind, name, target):
    """The source of a plugin module that offers one component."""
    return (
        "import graftwork\n"
        "@graftwork.hookimpl\n"
        f"def graftwork_{kind}s():\n"
        f"    return [graftwork.Component({name!r}, 'A test component', {target!r})]\n"
    )
