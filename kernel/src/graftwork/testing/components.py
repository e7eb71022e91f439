"""The contracts of adapters, optimizers and devices, tried on a small task of the kit's own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graftwork
from graftwork.model.job import choose_device
from graftwork.settings.layers import Overrides, to_layer
from graftwork.testing.rules import Broken, check_offer, check_resume, require_close, rule, scratch_environment

_TOKENS, _WIDTH = 12, 16


class _Net(nn.Module):
    """Has each usual kind of layer, a tie, and one layer that is not a target."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mix = nn.Embedding(_TOKENS, _WIDTH), nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1)
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)
        self.norm, self.untargeted = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, _TOKENS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids: Tensor) -> Tensor:
        states = self.mix(self.embed(ids).mT).mT
        logits: Tensor = self.head(self.untargeted(self.norm(states + self.down(F.gelu(self.up(states))))))
        return logits


_TARGETS = ["embed", "mix", "up", "down", "head"]


class _ConformanceTask(graftwork.Task):
    """The conformance kit's own: each token predicts the one after it."""

    defaults = {"train": {"batch_size": 8, "holdout": 0, "log_every": 1, "precision": "fp32"}, "device": "cpu"}

    def read(self, source: graftwork.Source) -> Iterator[graftwork.Example]:
        return (graftwork.Example({"ids": [(start + i) % _TOKENS for i in range(6)]}) for start in range(8))

    def build(self) -> nn.Module:
        return _Net()

    def adapter_targets(self, model: nn.Module) -> list[str]:
        return _TARGETS

    def loss(self, model: Any, batch: Any, step: graftwork.Step) -> Tensor:
        return F.cross_entropy(model(batch["ids"]).mT, (batch["ids"] + 1) % _TOKENS, reduction="none").mean(1)


def _job(kind: str, name: str, settings: Overrides | None) -> tuple[str, dict[str, Any]]:
    """`settings` may leave the group out: `rank` for `adapter.rank`."""
    keys = {entry.key[entry.key[0] == kind :]: entry.value for entry in to_layer(settings)}
    return graftwork.register(_ConformanceTask), {kind: name} | {
        ".".join((kind, *key)): value for key, value in keys.items()
    }


def _require_descent(task: str, out: Path, settings: dict[str, Any], steps: int) -> None:
    run = graftwork.train(task, out.parent, out=out, settings=settings | {"train.steps": steps})
    first, *_, last = (line["loss"] for line in run.metrics())
    if not last < first:
        raise Broken(f"the loss went from {first} to {last} in {steps} steps on the same examples")


def check_adapter(adapter: str | type[graftwork.Adapter], settings: Overrides | None = None) -> None:
    """Check an adapter with the given settings, which must leave the base model's weights frozen."""
    task, settings = _job("adapter", check_offer("adapter", adapter), settings)
    with scratch_environment() as folder:
        resolved = graftwork.resolve_settings(task, settings=settings)["adapter"]
        cls = graftwork.component("adapter", resolved.pop("name"))
        torch.manual_seed(0)
        model, ids = _Net().requires_grad_(False).eval(), torch.arange(_TOKENS).view(2, -1)
        plain, own, untargeted = copy.deepcopy(model), list(model.parameters()), model.untargeted

        with rule("it starts as the identity"):
            cls(cls.Settings(**resolved)).attach(model, _TARGETS)
            require_close({"the output": plain(ids)}, {"the output": model.eval()(ids).detach()}, tolerance=1e-5)
        with rule("it trains only what it says"):
            trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
            if any(parameter.requires_grad or parameter not in set(model.parameters()) for parameter in own):
                raise Broken("a weight of the base model is trainable, or no longer in the model")
            if not trainable or (model.untargeted is not untargeted and not resolved.get("targets")):
                raise Broken("a layer that is not a target was adapted" if trainable else "nothing is trainable")
            model(ids).sum().backward()
            if unused := [name for name, parameter in trainable.items() if parameter.grad is None]:
                raise Broken(f"{unused[0]} gets no gradient")

        base = graftwork.train(task, folder, out=folder / "base", settings={"train.steps": 0})
        run = check_resume(task, folder, {"data": folder, "base": base.path}, settings | {"optimizer.lr": 0.05})
        with rule("it saves and loads"), torch.no_grad():
            for parameter in trainable.values():
                parameter.add_(0.1 * torch.randn_like(parameter))
            expected, saved = model(ids), copy.deepcopy(model.state_dict())
            require_close(saved, model.train().state_dict(), tolerance=0)
            cls(cls.Settings(**resolved)).attach(plain, _TARGETS)
            plain.load_state_dict(saved)
            require_close({"the output": expected}, {"the output": plain.eval()(ids)}, tolerance=1e-5)
        with rule("it merges to equal outputs"), torch.no_grad():
            run = graftwork.load(run.path, device="cpu")
            merged = run.merged()
            kinds = [[type(module) for module in each.modules()] for each in (merged, _Net())]
            if kinds[0] != kinds[1] or merged.state_dict().keys() != _Net().state_dict().keys():
                raise Broken("the merged model has other layers or weights than the plain one")
            require_close({"the output": run.model(ids)}, {"the output": merged(ids)}, tolerance=1e-4)


def check_optimizer(optimizer: str | type[graftwork.Optimizer], settings: Overrides | None = None) -> None:
    """Check an optimizer with the given settings."""
    task, settings = _job("optimizer", check_offer("optimizer", optimizer), settings)
    with scratch_environment() as folder:
        check_resume(task, folder, {"data": folder}, settings)
        with rule("it descends"):
            _require_descent(task, folder / "descent", settings, steps=20)


def check_device(device: str | type[graftwork.Device], settings: Overrides | None = None) -> None:
    """Check a device, in each precision that it offers. It must be available on this machine."""
    name = check_offer("device", device)
    task, settings = _job("device", name, settings)
    with scratch_environment() as folder, rule("it runs a step"):
        for precision in choose_device(name).precisions():
            chosen = {"train.precision": precision, "optimizer.lr": 0.01}
            _require_descent(task, folder / precision, settings | chosen, steps=16)
