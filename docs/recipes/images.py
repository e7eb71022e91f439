"""An image classifier with augmentation and gradual unfreezing. Needs `pip install pillow`."""

import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import nn

import graftwork
from graftwork import Example, Monitor, Output, Problem, Sample, Sum, UserError, setting


class Images(graftwork.Task):
    class Settings(graftwork.Settings):
        size: int = setting(32, "Side of the square that each image is scaled and cropped to.", ge=8)
        shift: int = setting(4, "Training shifts each image by up to this many pixels.", ge=0)
        flip: bool = setting(True, "Training mirrors half of the images.")
        thaw_every: int = setting(
            1, "Unfreeze one more stage, from the top, after this many epochs. Use 0 to train all from the start.", ge=0
        )

    formats = "A folder with a folder of images for each class: DATA/cat/1.jpg."
    defaults = {"optimizer.lr": 3e-3, "train.epochs": 20}
    monitor = Monitor("accuracy", "max")
    file_fields = ("image",)
    prepared_by = ("size",)

    def read(self, source):
        for path in sorted(source.path.rglob("*")):
            parts = path.relative_to(source.path).parts
            if path.is_dir() or path.name in ("Thumbs.db", "desktop.ini") or any(p.startswith(".") for p in parts):
                continue
            if len(parts) != 2:
                source.reject(str(path), "it is not in a class's folder. Lay the images out as DATA/CLASS/IMAGE.")
                continue
            label, digest = parts[0], hashlib.sha256(path.read_bytes()).hexdigest()
            yield Example({"image": str(path), "label": label}, str(path), content=[digest, label], labels=[label])

    def fit(self, examples):
        known = self.assets.get("labels", [])  # from a run given as --base
        self.assets["labels"] = known + sorted({example.values["label"] for example in examples} - set(known))

    def prepare(self, examples):
        labels = self.assets["labels"]
        for example in examples:
            try:
                if (label := example.values["label"]) not in labels:
                    raise UserError(f'no training image has the class "{label}". Add some.')
                yield {"pixels": self.pixels(example.values["image"]), "label": labels.index(label)}
            except UserError as error:
                yield Problem(example.place, error.cause)

    def pixels(self, path):
        """[3, size, size], as bytes."""
        try:
            with Image.open(path) as image:
                if image.mode.startswith(("I", "F")):  # converting would clip it to white
                    raise ValueError("it has more than 8 bits a pixel")
                upright = ImageOps.exif_transpose(image).convert("RGBA")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(f"cannot read the image ({error}). Save it as an 8-bit PNG or JPEG.", place=path) from error
        opaque = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        return np.array(ImageOps.fit(opaque, (self.settings.size, self.settings.size))).transpose(2, 0, 1)

    def augment(self, item, generator):
        size, shift = self.settings.size, self.settings.shift
        top, left = torch.randint(2 * shift + 1, (2,), generator=generator).tolist()
        padded = np.pad(item["pixels"], ((0, 0), (shift, shift), (shift, shift)), "edge")
        item["pixels"] = padded[:, top : top + size, left : left + size]
        if self.settings.flip and torch.rand((), generator=generator) < 0.5:
            item["pixels"] = item["pixels"][:, :, ::-1]
        return item

    def build(self):
        stages = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.GELU())
            for inputs, outputs in ((3, 16), (16, 32), (32, 64))
        ]
        return nn.ModuleDict({"stages": nn.Sequential(*stages), "head": nn.Linear(64, len(self.assets["labels"]))})

    def before_epoch(self, model, dataset, context):
        for depth, stage in enumerate(reversed(model.stages), start=1):
            stage.requires_grad_(context.epoch >= depth * self.settings.thaw_every)
        return {}

    def loss(self, model, batch, step):
        scores = classify(model, batch["pixels"])
        right = (scores.argmax(1) == batch["label"]).sum()
        return {"loss": F.cross_entropy(scores, batch["label"], reduction="none"), "accuracy": Sum(right, weight=0)}

    def predict(self, model, rows, options):
        labels = self.assets["labels"]
        for row in rows:
            if not row.text("image"):
                raise UserError("the row names no image. Give its path in the field image.", place=row.place)
            pixels = torch.tensor(self.pixels(row.text("image")), device=self.device)
            probability, best = classify(model, pixels[None])[0].softmax(0).max(0)
            yield Output({"label": labels[best], "probability": probability.item()})

    @classmethod
    def sample(cls, folder):
        random = np.random.default_rng(0)
        for shape in ("ellipse", "line", "rectangle"):
            (folder / shape).mkdir()
            for number in range(100):
                image, corners = Image.new("RGB", (32, 32)), [*random.integers(2, 10, 2), *random.integers(22, 30, 2)]
                getattr(ImageDraw.Draw(image), shape)(corners, fill=tuple(random.integers(100, 256, 3)))
                image.save(folder / shape / f"{number}.png")
        return Sample(folder, rows=[{"image": str(folder / shape / "0.png")} for shape in ("ellipse", "line")])


def classify(model, pixels):
    """[B, 3, size, size] -> [B, classes]"""
    return model.head(model.stages(pixels / 127.5 - 1).mean((2, 3)))
