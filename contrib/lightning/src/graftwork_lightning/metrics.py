"""Collects what the module logs. Lightning reduces it over the epoch, and it is kept until metrics.jsonl is written."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor, nn

from graftwork import UserError

_REDUCTIONS = ("mean", "sum", "min", "max")


class Results(_ResultCollection):
    """The Trainer's collection for `self.log`, in training or in validation."""

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self.unwritten: dict[str, float] = {}
        self.last_epoch: dict[str, Tensor] = {}
        """The latest epoch's values under every name by which a callback could monitor them."""

    def log(self, hook: str, name: str, value: Any, **given: Any) -> None:
        """Key each value by its name and options instead of its hook, so that a checkpoint can rebuild the entries."""
        options = {key: given[key] for key in ("on_step", "on_epoch", "logger", "metric_attribute")}
        options["reduce_fx"] = _reduction(name, given["reduce_fx"])
        if not self.training and not options["on_epoch"]:
            options.update(on_step=False, on_epoch=True)  # a validation has only one line of metrics.jsonl
        super().log(repr(options), name, value, batch_size=given["batch_size"], **options)

        current = value if isinstance(value, Tensor) else value._forward_cache
        if self.training and options["on_step"] and options["logger"] and current is not None:
            self.write(f"{name}_step" if options["on_epoch"] else name, current)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        """Lightning calls this without arguments at the end of an epoch."""
        if fx is not None:
            return
        reduced = self.metrics(on_step=False)
        for name, value in reduced["log"].items():
            self.write(name, value)
        self.last_epoch.update(reduced["callback"])
        super().reset()

    def write(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.numel() != 1:
            raise UserError(f'self.log("{name}"): this metric computes more than one number. Log each of them.')
        self.unwritten[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def take(self) -> dict[str, float]:
        values, self.unwritten = self.unwritten, {}
        return values

    def running_sums(self) -> dict[str, dict[str, Any]]:
        """The running sums of the epoch so far, by name. A torchmetrics object keeps its sums itself."""
        return {
            result.meta.name: {
                "total": result.value if result.is_tensor else None,
                "count": int(getattr(result, "cumulated_batch_size", 0)),
                "metric": result.meta.metric_attribute,
                "is_written": result.meta.logger,
                "reduction": result.meta.reduce_fx.__name__,
                "suffix": "_epoch" if result.meta.forked else "",
            }
            for _, result in self.valid_items()
            if result.meta.on_epoch
        }

    def restore_sums(self, sums: dict[str, dict[str, Any]], module: nn.Module) -> None:
        self.clear()
        for name, entry in sums.items():
            total = entry["total"]
            options = {"on_step": bool(entry["suffix"]), "on_epoch": True, "logger": entry["is_written"]}
            options |= {"reduce_fx": entry["reduction"], "metric_attribute": entry["metric"], "batch_size": 1}
            self.log("", name, module.get_submodule(entry["metric"]) if total is None else total, **options)
            result = self.result_metrics[-1]
            result._forward_cache = None  # a sum is not the value of a step
            result.cumulated_batch_size = torch.tensor(entry["count"])


def _reduction(name: str, given: Any) -> str:
    reduction = str(getattr(given, "__name__", given)).lower().replace("avg", "mean")
    if reduction not in _REDUCTIONS:
        raise UserError(f'self.log("{name}", reduce_fx={reduction}): choose from {", ".join(_REDUCTIONS)}.')
    return reduction
