"""graftwork: a training framework in which everything trainable is a plugin.

The names below are the whole public interface, with `graftwork.testing`. Each is imported on first
use, so that importing this package loads no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graftwork.adapter import Adapter
    from graftwork.api import check, load, resume, train
    from graftwork.compose import resolve_settings
    from graftwork.data.records import Record, Records
    from graftwork.data.source import Example, Source
    from graftwork.data.store import Dataset, Item
    from graftwork.device import Device, DeviceSettings
    from graftwork.engine.context import Context, Step
    from graftwork.errors import Interrupted, Problem, UserError, first_line, suggest
    from graftwork.events import Event
    from graftwork.hookspecs import Component, hookimpl, hookspec
    from graftwork.optimizer import Optimizer, OptimizerSettings, Schedule, ScheduleSettings
    from graftwork.packing import Packing, attention, pack, to_device
    from graftwork.progress import track
    from graftwork.registry import component, components, register
    from graftwork.run.assets import Assets
    from graftwork.run.files import atomic, writing
    from graftwork.run.folder import RunFolder
    from graftwork.settings import Settings, setting
    from graftwork.task import Base, Evaluation, Exporter, Group, Imported, Losses, Monitor, Output, Sample, Sum, Task
    from graftwork.trained import Run

_HOMES = {
    "adapter": "Adapter",
    "api": "check load resume train",
    "compose": "resolve_settings",
    "data.records": "Record Records",
    "data.source": "Example Source",
    "data.store": "Dataset Item",
    "device": "Device DeviceSettings",
    "engine.context": "Context Step",
    "errors": "Interrupted Problem UserError first_line suggest",
    "events": "Event",
    "hookspecs": "Component hookimpl hookspec",
    "optimizer": "Optimizer OptimizerSettings Schedule ScheduleSettings",
    "packing": "Packing attention pack to_device",
    "progress": "track",
    "registry": "component components register",
    "run.assets": "Assets",
    "run.files": "atomic writing",
    "run.folder": "RunFolder",
    "settings": "Settings setting",
    "task": "Base Evaluation Exporter Group Imported Losses Monitor Output Sample Sum Task",
    "trained": "Run",
}

__all__ = [
    "Adapter",
    "Assets",
    "Base",
    "Component",
    "Context",
    "Dataset",
    "Device",
    "DeviceSettings",
    "Evaluation",
    "Event",
    "Example",
    "Exporter",
    "Group",
    "Imported",
    "Interrupted",
    "Item",
    "Losses",
    "Monitor",
    "Optimizer",
    "OptimizerSettings",
    "Output",
    "Packing",
    "Problem",
    "Record",
    "Records",
    "Run",
    "RunFolder",
    "Sample",
    "Schedule",
    "ScheduleSettings",
    "Settings",
    "Source",
    "Step",
    "Sum",
    "Task",
    "UserError",
    "atomic",
    "attention",
    "check",
    "component",
    "components",
    "first_line",
    "hookimpl",
    "hookspec",
    "load",
    "pack",
    "register",
    "resolve_settings",
    "resume",
    "setting",
    "suggest",
    "to_device",
    "track",
    "train",
    "writing",
]

if not TYPE_CHECKING:  # a type checker would take any misspelt name for granted

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"graftwork.{home}"), name)
                return value
        raise AttributeError(f"module 'graftwork' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
