"""A job: the settings, base model and assets from which a task and its model are made."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graftwork.contracts.device import Device, DeviceSettings
from graftwork.contracts.storage import Defer, Storage
from graftwork.contracts.task import Task
from graftwork.contracts.values import Base
from graftwork.errors import UserError
from graftwork.model.base import BaseRecord
from graftwork.registry import component, get_registry
from graftwork.run.assets import Assets
from graftwork.settings.compose import Config

log = logging.getLogger("graftwork")


@dataclass
class Job:
    config: Config
    base: BaseRecord | None
    assets: Path
    inherited: Mapping[str, Any] | None = None
    """For a new run, the task settings that its base model determines."""

    def task(self, device: torch.device | None = None, defer: Defer | None = None, with_weights: bool = True) -> Task:
        """Create the task. `defer` and `with_weights` are passed on to its `Base`."""
        base = None
        if self.base and "name" in self.base:
            base = Base(self.base["name"], self.base.get("revision"), with_weights, defer)
        task: Task = self.config.make("task", Assets(self.assets), base)
        if device:
            task.device = device
        return task


def make_storage(name: str) -> Storage:
    try:
        storage: Storage = component("storage", name)()
    except UserError as error:
        raise UserError(error.cause, place=f"train.frozen={name}") from error
    if cause := storage.unavailable():
        raise UserError(f"{cause}.", place=f"train.frozen={name}")
    return storage


def make_device(config: Config) -> Device:
    return choose_device(config.names["device"], config.settings["device"])


def choose_device(name: str | torch.device, settings: Any = None) -> Device:
    """For `auto`, the available device of the highest rank. A `torch.device` also says which of several GPUs."""
    if isinstance(name, torch.device):
        settings = None if name.index is None else DeviceSettings(ids=[name.index])
        name = name.type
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
            log.warning("The device %s is skipped: %s", offer.component.name, error)
    raise UserError(f"device={name}: {cause}. Choose another; `graftwork doctor` shows which work here.")
