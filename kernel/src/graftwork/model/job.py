"""A job: the settings, base and assets from which a task and its model are made."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from graftwork.contracts.device import Device
from graftwork.contracts.task import Base, Task
from graftwork.errors import UserError
from graftwork.model.base import BaseRecord
from graftwork.registry import get_registry
from graftwork.run.assets import Assets
from graftwork.settings.compose import Config

log = logging.getLogger("graftwork")


@dataclass
class Job:
    config: Config
    base: BaseRecord | None
    assets: Path
    inherited: Mapping[str, Any] | None = None
    """Of a new run: the task's settings that its base has fixed."""

    def task(self, device: torch.device | None = None, weights: Literal["now", "streamed", "never"] = "now") -> Task:
        base = (
            Base(self.base["name"], self.base.get("revision"), weights) if self.base and "name" in self.base else None
        )
        task: Task = self.config.make("task", Assets(self.assets), base)
        has_own_device = "device" in vars(task) or type(task).device is not Task.device
        if device and not has_own_device:
            task.device = device
        return task


def make_device(config: Config) -> Device:
    return choose_device(config.names["device"], config.settings["device"])


def choose_device(name: str, settings: Any = None) -> Device:
    """For `auto`, the available device of the highest rank."""
    registry = get_registry()
    offers = [registry.find("device", name)]
    if name == "auto":
        offers = [offer for offer in registry.ranked("device") if offer.component.name != "auto"]
    cause = "no device is installed"
    for offer in offers:
        try:
            cls = offer.load()
            device: Device = cls(cls.Settings(**(settings.model_dump() if settings else {})))
            if (reason := device.unavailable()) is None:
                return device
            cause = reason
        except Exception as error:
            if name != "auto":
                raise
            log.warning("The device %s is passed over: %s", offer.component.name, error)
    raise UserError(f"device={name}: {cause}. Choose another; `graftwork doctor` shows which work here.")
