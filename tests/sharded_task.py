"""A task that uses its model in every way that makes sharding hard."""

import torch
from torch import nn

import graftwork


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.rare = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 8)

    def forward(self, x, is_rare):
        x = x + self.down(self.up(x).tanh())
        return x + self.rare(x) * is_rare if is_rare.any() else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.tables = nn.ModuleList([nn.Embedding(7, 8)])
        self.offset = nn.Parameter(torch.zeros(3))

    def forward(self, numbers, backwards=False):
        x, is_rare = self.tables[0].weight[numbers % 7], (numbers == 3)[:, None]
        for block in self.blocks[::-1] if backwards else self.blocks:
            x = block(x, is_rare)
        return x.sum(1) + (self.offset.sum() * is_rare[:, 0] if is_rare.any() else 0)


class Awkward(graftwork.Task):
    def read(self, source):
        return [graftwork.Example({"number": number}, split="val" if number > 4 else "train") for number in range(6)]

    def build(self):
        return Net()

    def loss(self, model, batch, step):
        with step.without_adapter():
            before = model(batch["number"])
        now = model(batch["number"])
        return {"error": (now - batch["number"]).square(), "drift": (now - before).square()}

    def before_epoch(self, model, dataset, context):
        for weight in model.blocks[0].parameters():
            if weight.requires_grad:
                weight.mul_(0.9)
        return {}

    def evaluate(self, model, dataset, context):
        """Only the first process generates."""
        numbers = torch.tensor([1])
        for _ in range(3 if context.is_main else 0):
            numbers = torch.cat([numbers, (10 * model(numbers)[-1:]).long().abs()])
        return graftwork.Evaluation({"generated": model(numbers).sum()})


class Disordered(Awkward):
    def loss(self, model, batch, step):
        return model(batch["number"], backwards=torch.distributed.get_rank() == 1).square()
