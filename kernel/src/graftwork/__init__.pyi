from .api import check, load, resume, train
from .contracts.adapter import Adapter
from .contracts.device import Device, DeviceSettings
from .contracts.event import Event
from .contracts.lazy import LazyWeight
from .contracts.optimizer import Optimizer, OptimizerSettings, Schedule, ScheduleSettings
from .contracts.step import Context, Step
from .contracts.strategy import Strategy
from .contracts.task import Base, Evaluation, Exporter, Group, Imported, Losses, Monitor, Output, Sample, Sum, Task
from .data.records import Record, Records
from .data.source import Example, Source
from .data.store import Dataset, Item
from .distributed.spawning import spawn
from .errors import Interrupted, Problem, UserError, first_line, suggest
from .hookspecs import Component, hookimpl, hookspec
from .model.inference import Inference
from .packing.attention import attention
from .packing.sequences import Packing, pack, to_device
from .progress import track
from .registry import component, components
from .run.assets import Assets
from .run.files import atomic, writing
from .run.folder import RunFolder
from .run.outputs import OutputFolder, write_output
from .settings.compose import resolve_settings
from .settings.schema import Settings, setting
from .trained import Run
from .unpackaged import register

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
    "Inference",
    "Interrupted",
    "Item",
    "LazyWeight",
    "Losses",
    "Monitor",
    "Optimizer",
    "OptimizerSettings",
    "Output",
    "OutputFolder",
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
    "Strategy",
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
    "spawn",
    "suggest",
    "to_device",
    "track",
    "train",
    "write_output",
    "writing",
]
