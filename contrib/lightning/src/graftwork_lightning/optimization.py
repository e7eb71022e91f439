"""The module's own optimizer and schedulers, from any form that `configure_optimizers` may return."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from graftwork import UserError, suggest
from graftwork_lightning.attributes import kept_schedulers
from graftwork_lightning.values import NotPlain, decode, encode, encode_plain


@dataclass
class SchedulerConfig:
    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True
    name: str | None = None


class Optimization:
    def __init__(self, module: nn.Module, returned: Any) -> None:
        self._module, self._place = module, f"{type(module).__name__}.configure_optimizers"
        optimizers, schedulers, monitor = self._unpack(returned)
        if len(optimizers) > 1:
            raise self._refusal(f"it returns {len(optimizers)} optimizers. Write a graftwork task with `phases`.")
        if not optimizers or not isinstance(optimizers[0], torch.optim.Optimizer):
            raise self._refusal("it returns no optimizer. Return one torch.optim.Optimizer.")
        self.optimizer: torch.optim.Optimizer = optimizers[0]
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            name = type(self.optimizer).__name__
            raise self._refusal(f"{name} needs a closure, to compute the loss several times a step. Choose another.")
        self.schedulers = [self._configured(scheduler, monitor) for scheduler in schedulers]
        self.names()

    def names(self) -> list[list[str]]:
        """Of the parameters in each group."""
        names = {weight: name for name, weight in self._module.named_parameters()}
        groups = [group["params"] for group in self.optimizer.param_groups]
        if any(weight not in names for group in groups for weight in group):
            raise self._refusal(
                "it optimizes a tensor that is no parameter of the module, and so would be in no checkpoint. "
                "Make it an nn.Parameter of the module."
            )
        return [[names[weight] for weight in group] for group in groups]

    def one_cycles(self) -> dict[str, OneCycleLR]:
        """By name: those that `configure_optimizers` returned, and those that the module keeps and steps itself."""
        found = {f"scheduler {number}": config.scheduler for number, config in enumerate(self.schedulers)}
        found |= {place: kept for place, kept in kept_schedulers(self._module).items() if kept not in found.values()}
        return {name: scheduler for name, scheduler in found.items() if isinstance(scheduler, OneCycleLR)}

    def due(self, interval: str, count: int, figures: Mapping[str, Any] | None) -> Iterator[tuple[Any, Any]]:
        """Schedulers to step after `count` batches or epochs: with `figures` those that watch one, else the others."""
        for config in self.schedulers:
            if config.interval != interval or count % config.frequency:
                continue
            if figures is None and not config.reduce_on_plateau:
                yield config.scheduler, None
            elif figures is not None and config.reduce_on_plateau and config.monitor:
                if config.monitor in figures:
                    yield config.scheduler, figures[config.monitor]
                elif config.strict:
                    nearest = suggest(config.monitor, figures)
                    raise self._refusal(f'a scheduler monitors "{config.monitor}", which is not logged. {nearest}')

    def checkpoint_state(self) -> dict[str, Any]:
        try:
            optimizer = encode(self.optimizer.state_dict())
        except NotPlain as error:
            raise self._refusal(f"the optimizer's state holds a {error}, which no checkpoint can. Remove it.") from None
        schedulers = [_scheduler_state(config.scheduler) for config in self.schedulers]
        return {"names": self.names(), "optimizer": optimizer, "schedulers": schedulers}

    def restore_state(self, state: dict[str, Any], device: torch.device) -> None:
        for names in state["names"][len(self.optimizer.param_groups) :]:  # a hook has added these
            self.optimizer.add_param_group({"params": [self._module.get_parameter(name) for name in names]})
        self.optimizer.load_state_dict(decode(state["optimizer"], device))
        for config, stored in zip(self.schedulers, state["schedulers"], strict=True):
            _restore_scheduler(config.scheduler, stored, device)

    def _unpack(self, returned: Any) -> tuple[list[Any], list[Any], str | None]:
        if not isinstance(returned, list | tuple):
            returned = [returned]
        if len(returned) == 2 and isinstance(returned[0], list):
            optimizers, schedulers = returned
            return optimizers, schedulers if isinstance(schedulers, list) else [schedulers], None
        if len(returned) == 1 and isinstance(given := returned[0], Mapping):
            self._require_known(given, ["optimizer", "lr_scheduler", "monitor"])
            schedulers = [given["lr_scheduler"]] if "lr_scheduler" in given else []
            return [given.get("optimizer")], schedulers, given.get("monitor")
        return list(returned), [], None

    def _configured(self, given: Any, monitor: str | None) -> SchedulerConfig:
        given = given if isinstance(given, Mapping) else {"scheduler": given}
        self._require_known(given, [field.name for field in fields(SchedulerConfig)])
        scheduler = given.get("scheduler")
        defaults = {"monitor": monitor, "reduce_on_plateau": isinstance(scheduler, ReduceLROnPlateau)}
        if getattr(scheduler, "optimizer", None) is not self.optimizer:
            raise self._refusal(f"its {type(scheduler).__name__} is no scheduler of its optimizer. Return one that is.")
        config = SchedulerConfig(**{**defaults, **given})
        if config.interval not in ("step", "epoch"):
            raise self._refusal(f'the interval "{config.interval}" is unknown. Write "step" or "epoch".')
        if config.reduce_on_plateau and config.monitor is None:
            raise self._refusal(f'{type(scheduler).__name__} watches a logged figure. Name it under "monitor".')
        return config

    def _require_known(self, given: Mapping[str, Any], known: list[str]) -> None:
        for key in given:
            if key not in known:
                raise self._refusal(f'the key "{key}" has no effect where it stands. {suggest(key, known)}')

    def _refusal(self, cause: str) -> UserError:
        return UserError(cause, place=self._place)


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """A `state_dict` may hold functions, which the scheduler that is made on continuing has too."""
    parts = [_scheduler_state(part) for part in getattr(scheduler, "_schedulers", ())]  # of a SequentialLR
    own = {name: value for name, value in scheduler.state_dict().items() if name != "_schedulers"}
    return {"own": encode_plain(own), "parts": parts}


def _restore_scheduler(scheduler: Any, stored: dict[str, Any], device: torch.device) -> None:
    own = {name: decode(value, device) for name, value in stored["own"].items()}
    scheduler.load_state_dict(scheduler.state_dict() | own)
    for part, state in zip(getattr(scheduler, "_schedulers", ()), stored["parts"], strict=True):
        _restore_scheduler(part, state, device)
