from .api import check, load, resume, train
from .builtin.devices import Cpu
from .contracts.adapter import Adapter
from .contracts.attention import attention
from .contracts.device import Device, DeviceSettings
from .contracts.exporter import Exporter
from .contracts.optimizer import Optimizer, OptimizerSettings, Schedule, ScheduleSettings
from .contracts.step import Context, Step
from .contracts.storage import LazyWeight, Storage
from .contracts.strategy import Strategy
from .contracts.task import Task
from .contracts.values import Base, Evaluation, Group, Imported, Losses, Monitor, Output, Sample, Sum
from .contracts.weights import replace_parameters
from .data.format import Format, Hints
from .data.json_lines import JsonLines
from .data.records import Record, Records
from .data.source import Example, Source
from .data.store import Dataset, Item
from .data.unpacked import cache_root
from .distributed.spawning import spawn
from .errors import Interrupted, Problem, UserError, first_line, suggest
from .events import Event
from .hookspecs import Component, hookimpl, hookspec
from .host import owns_process
from .input_file import InputFile
from .model.inference import Inference, model_loaded
from .packing import Packing, pack, to_device
from .progress import readable_size, track
from .registry import component, components
from .run.assets import Assets
from .run.files import atomic, hash_path, writing
from .run.folder import RunFolder
from .run.outputs import OutputFolder, write_output
from .settings.compose import read_options, resolve_settings
from .settings.schema import Settings, setting
from .trained import Run
from .training.outline import Outline
from .unpackaged import register

__all__ = [
    "Adapter",
    "Assets",
    "Base",
    "Component",
    "Context",
    "Cpu",
    "Dataset",
    "Device",
    "DeviceSettings",
    "Evaluation",
    "Event",
    "Example",
    "Exporter",
    "Format",
    "Group",
    "Hints",
    "Imported",
    "Inference",
    "InputFile",
    "Interrupted",
    "Item",
    "JsonLines",
    "LazyWeight",
    "Losses",
    "Monitor",
    "Optimizer",
    "OptimizerSettings",
    "Outline",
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
    "Storage",
    "Strategy",
    "Sum",
    "Task",
    "UserError",
    "atomic",
    "attention",
    "cache_root",
    "check",
    "component",
    "components",
    "first_line",
    "hash_path",
    "hookimpl",
    "hookspec",
    "load",
    "model_loaded",
    "owns_process",
    "pack",
    "read_options",
    "readable_size",
    "register",
    "replace_parameters",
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
