"""A Wasserstein GAN with a gradient penalty, which learns to draw points in the plane."""

import math
import zlib

import numpy as np
import torch
from torch import nn

import graftwork
from graftwork import Evaluation, Example, Group, Monitor, Output, Sample, Sum, setting

NOISE = 8
"""The width of the generator's input."""


class Gan(graftwork.Task):
    class Settings(graftwork.Settings):
        width: int = setting(64, "Width of the hidden layers.", architecture=True, ge=1)
        penalty: float = setting(0.1, "Weight of the gradient penalty.", ge=0)
        generator_lr: float = setting(
            1e-3, "The generator's learning rate. Keep it well below optimizer.lr, or the critic cannot keep up.", gt=0
        )

    formats = "A table with the columns x and y, scaled to about 1."
    defaults = {
        "optimizer": "adam",
        "optimizer.lr": 1e-2,
        "optimizer.betas": [0.0, 0.9],
        "schedule": "linear",
        "train.clip_norm": 0,
        "train.batch_size": 64,
        "train.steps": 2000,
    }
    monitor = Monitor("distance")  # the losses of two opponents do not say which checkpoint is best

    def read(self, source):
        rows = source.records(known=["x", "y"])
        rows.match({"x": ["x"], "y": ["y"]}, required=["x", "y"], setting=None)
        for row in rows:
            try:
                point = np.asarray_chkfinite([float(row.text("x")), float(row.text("y"))])
            except ValueError:
                source.reject(
                    row.place, f'"{row.text("x")}" and "{row.text("y")}" must be numbers. Write them as -1.5.'
                )
            else:
                yield Example({"point": point.tolist()}, row.place)

    def build(self):
        return nn.ModuleDict({"critic": self.network(2, 1), "generator": self.network(NOISE, 2)})

    def network(self, inputs, outputs):
        width = self.settings.width
        hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
        return nn.Sequential(*hidden, nn.Linear(width, outputs, bias=outputs > 1))  # a score's level has no gradient

    def phases(self, model):
        generator = Group(model.generator.parameters(), lr=self.settings.generator_lr)
        return {"critic": model.critic.parameters(), "generator": generator}

    def loss(self, model, batch, step):
        real, generators = batch["point"], step.generators()  # one for each example, so any layout draws the same
        fake = model.generator(noise(generators).to(step.device))
        if step.phase == "generator":
            return -model.critic(fake)[:, 0]

        shares = torch.stack([torch.rand(1, generator=generator) for generator in generators]).to(step.device)
        between = (shares * real + (1 - shares) * fake).detach().requires_grad_()
        (slopes,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        return {
            "gap": (model.critic(fake.detach()) - model.critic(real))[:, 0],
            "gradient_penalty": Sum((slopes.norm(dim=1) - 1).square().sum(), self.settings.penalty),
        }

    def evaluate(self, model, dataset, context):
        """The energy distance between real and drawn points, which is 0 where they are alike."""
        real = torch.tensor(np.stack([item["point"] for item in dataset])[:2000]).float().to(context.device)
        fake = model.generator(torch.randn(1000, NOISE).to(context.device)).float()
        distance = 2 * torch.cdist(real, fake).mean() - torch.cdist(real, real).mean() - torch.cdist(fake, fake).mean()
        return Evaluation({"distance": distance.item()})

    def predict(self, model, rows, options):
        """A point for each row; its text is the seed."""
        generators = [torch.Generator().manual_seed(zlib.crc32(row.text("text").encode())) for row in rows]
        points = model.generator(noise(generators).to(self.device))
        return [Output({"x": x, "y": y}) for x, y in points.tolist()]

    @classmethod
    def sample(cls, folder):
        rows = [f"{math.cos(angle):.4f},{math.sin(angle):.4f}\n" for angle in range(2000)]
        (folder / "circle.csv").write_text("x,y\n" + "".join(rows), encoding="utf-8")
        return Sample(folder / "circle.csv", rows=[{"text": "one"}, {"text": "two"}, {"text": "three"}])


def noise(generators):
    return torch.stack([torch.randn(NOISE, generator=generator) for generator in generators])
