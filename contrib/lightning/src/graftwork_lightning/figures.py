"""What `self.log` is given: single values, and their reduction over an epoch."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from graftwork import UserError

_REDUCTIONS = ("mean", "sum", "min", "max")


class Figures:
    """Stands where `LightningModule.log` hands a value to the Trainer, having checked it and chosen its defaults."""

    def __init__(self, module: Any, package: str) -> None:
        self._module = module
        self._extract_batch_size = importlib.import_module(f"{package}.utilities.data").extract_batch_size
        self.batch: Any = None
        self.stage = "train"
        self.latest: dict[str, Tensor] = {}
        """The Trainer's `callback_metrics`."""
        self.unwritten: dict[str, dict[str, float]] = {"train": {}, "val": {}}
        self.running: dict[str, dict[str, dict[str, Any]]] = {"train": {}, "val": {}}
        """By stage and name, what the epoch has gathered so far."""

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        on_step, on_epoch = options["on_step"], options["on_epoch"]
        # Validation has one line of metrics.jsonl, so there a value for each batch is averaged too.
        is_gathered = on_epoch or self.stage == "val"
        is_forked = on_step and on_epoch
        current = value if isinstance(value, Tensor) else value._forward_cache
        if on_step and current is not None:
            self.latest[name] = self.latest[f"{name}_step" if is_forked else name] = current.detach()
            if options["logger"] and self.stage == "train":
                self.write(f"{name}_step" if is_forked else name, current)
        if not is_gathered:
            return
        empty = {"total": None, "count": 0, "metric": options["metric_attribute"], "is_written": options["logger"]}
        empty |= {"reduction": _reduction(name, options["reduce_fx"]), "suffix": "_epoch" if is_forked else ""}
        entry = self.running[self.stage].setdefault(name, empty)
        if isinstance(value, Tensor):
            self._gather(entry, value.detach(), options["batch_size"])

    def add_to_mean(self, name: str, value: Tensor) -> None:
        options = {"logger": True, "reduce_fx": "mean", "metric_attribute": None, "batch_size": None}
        self.log("", name, value, on_step=False, on_epoch=True, **options)

    def write(self, name: str, value: Any) -> None:
        self.unwritten[self.stage][name] = float(value.detach() if isinstance(value, Tensor) else value)

    def take(self, stage: str) -> dict[str, float]:
        values, self.unwritten[stage] = self.unwritten[stage], {}
        return values

    def reduce(self) -> None:
        """Make the epoch's values so far visible, to the hook that ends it."""
        for name, entry in self.running[self.stage].items():
            if entry["metric"] is not None:
                value = self._module.get_submodule(entry["metric"]).compute()
                if not isinstance(value, Tensor) or value.numel() != 1:
                    raise UserError(f'self.log("{name}"): this metric computes more than one number. Log each of them.')
            elif entry["reduction"] == "mean":
                value = entry["total"] / entry["count"]
            else:
                value = entry["total"]
            self.latest[name] = self.latest[name + entry["suffix"]] = value
            if entry["is_written"]:
                self.write(name + entry["suffix"], value)

    def end_epoch(self) -> None:
        self.reduce()
        for entry in self.running[self.stage].values():
            if entry["metric"] is not None:
                self._module.get_submodule(entry["metric"]).reset()
        self.running[self.stage] = {}

    def _gather(self, entry: dict[str, Any], value: Tensor, size: int | None) -> None:
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        if entry["reduction"] == "mean":
            if size is None:
                size = 1 if self.batch is None else self._extract_batch_size(self.batch)
            value, entry["count"] = value * size, entry["count"] + size
        if entry["total"] is None:
            entry["total"] = value
        else:
            combine = {"min": torch.minimum, "max": torch.maximum}.get(entry["reduction"], torch.add)
            entry["total"] = combine(entry["total"], value)


def _reduction(name: str, given: Any) -> str:
    reduction = str(getattr(given, "__name__", given)).lower().replace("avg", "mean")
    if reduction not in _REDUCTIONS:
        raise UserError(f'self.log("{name}", reduce_fx={reduction}): choose from {", ".join(_REDUCTIONS)}.')
    return reduction
