"""The module's own optimizers and schedulers: checking what `configure_optimizers` returns, and saving its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.core import optimizer as lightning_optimizer
from lightning.pytorch.trainer.call import _call_lightning_module_hook
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import OneCycleLR

from graftwork import UserError, suggest
from graftwork_lightning.attributes import kept_schedulers
from graftwork_lightning.values import decode, encode_or_refuse, encode_plain


class Optimization:
    """Calls `configure_optimizers`, and gives the result to the Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._module = module = trainer.lightning_module
        returned = _call_lightning_module_hook(trainer, "configure_optimizers")
        if not returned:
            raise self._refusal("it returns no optimizer. Return a torch.optim.Optimizer.")
        for entry in returned if isinstance(returned, list | tuple) else [returned]:
            self._require_known(entry, ["optimizer", "lr_scheduler", "monitor"])
        try:
            self.optimizers, self.schedulers = self._unpack(returned)
        except MisconfigurationException as error:
            raise self._refusal(str(error)) from None
        if module.automatic_optimization and len(self.optimizers) > 1:
            raise self._refusal(
                f"it returns {len(self.optimizers)} optimizers, which needs manual optimization. "
                "Set self.automatic_optimization = False, and step them in training_step."
            )
        for optimizer in self.optimizers:
            self.names(optimizer)  # refuses tensors that are not the module's parameters
        trainer.strategy.optimizers = self.optimizers
        trainer.strategy.lr_scheduler_configs = self.schedulers

    def names(self, optimizer: torch.optim.Optimizer) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        names = {weight: name for name, weight in self._module.named_parameters()}
        groups = [group["params"] for group in optimizer.param_groups]
        if any(weight not in names for group in groups for weight in group):
            raise self._refusal(
                "it optimizes a tensor that is not a parameter of the module, so no checkpoint would hold it. "
                "Make it an nn.Parameter of the module."
            )
        return [[names[weight] for weight in group] for group in groups]

    def weights(self) -> set[torch.Tensor]:
        """All parameters that some optimizer updates."""
        return {weight for each in self.optimizers for group in each.param_groups for weight in group["params"]}

    def one_cycles(self) -> dict[str, OneCycleLR]:
        """The OneCycleLR schedulers by name, whether `configure_optimizers` returned them or the module keeps them."""
        found = {f"scheduler {number}": config.scheduler for number, config in enumerate(self.schedulers)}
        found |= {place: kept for place, kept in kept_schedulers(self._module).items() if kept not in found.values()}
        return {name: scheduler for name, scheduler in found.items() if isinstance(scheduler, OneCycleLR)}

    def checkpoint_state(self) -> dict[str, Any]:
        first, *others = [
            {
                "names": self.names(each),
                "optimizer": encode_or_refuse(each.state_dict(), f"{type(each).__name__}.state_dict"),
            }
            for each in self.optimizers
        ]
        schedulers = [_scheduler_state(config.scheduler) for config in self.schedulers]
        return {**first, "others": others, "schedulers": schedulers}

    def restore_state(self, state: dict[str, Any], device: torch.device) -> None:
        for optimizer, stored in zip(self.optimizers, [state, *state.get("others", ())], strict=True):
            for names in stored["names"][len(optimizer.param_groups) :]:  # a hook has added these
                optimizer.add_param_group({"params": [self._module.get_parameter(name) for name in names]})
            optimizer.load_state_dict(decode(stored["optimizer"], device))
        for config, stored in zip(self.schedulers, state["schedulers"], strict=True):
            _restore_scheduler(config.scheduler, stored, device)

    def _unpack(self, returned: Any) -> tuple[list[torch.optim.Optimizer], list[LRSchedulerConfig]]:
        optimizers, schedulers, monitor = lightning_optimizer._configure_optimizers(returned)
        for scheduler in schedulers:
            self._require_known(scheduler, [field.name for field in dataclasses.fields(LRSchedulerConfig)])
        if self._module.automatic_optimization:
            configs = lightning_optimizer._configure_schedulers_automatic_opt(schedulers, monitor)
        else:
            configs = lightning_optimizer._configure_schedulers_manual_opt(schedulers)
        lightning_optimizer._validate_optimizers_attached(optimizers, configs)
        return optimizers, configs

    def _require_known(self, given: Any, known: list[str]) -> None:
        """Refuse a misspelt key. Lightning would only warn, and then train without the scheduler under that key."""
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                raise self._refusal(f'the key "{key}" has no effect there. {suggest(key, known)}')

    def _refusal(self, cause: str) -> UserError:
        return UserError(cause, place=f"{type(self._module).__name__}.configure_optimizers")


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """The `state_dict` without any functions in it. A resumed run creates its scheduler with those functions again."""
    parts = [_scheduler_state(part) for part in getattr(scheduler, "_schedulers", ())]  # of a SequentialLR
    own = {name: value for name, value in scheduler.state_dict().items() if name != "_schedulers"}
    return {"own": encode_plain(own), "parts": parts}


def _restore_scheduler(scheduler: Any, stored: dict[str, Any], device: torch.device) -> None:
    own = {name: decode(value, device) for name, value in stored["own"].items()}
    scheduler.load_state_dict(scheduler.state_dict() | own)
    for part, state in zip(getattr(scheduler, "_schedulers", ()), stored["parts"], strict=True):
        _restore_scheduler(part, state, device)
