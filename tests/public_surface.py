"""All that users may rely on, a line each. Run this file to add what is new to public_surface.txt.

A line is never removed from that file once it has been released.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import pydantic
import typer

import graftwork
from graftwork.cli import _COMMANDS
from graftwork.registry import get_registry
from graftwork.settings.schema import TrainSettings

RECORD = Path(__file__).with_suffix(".txt")
HANDED_OVER = {"Assets", "Context", "Dataset", "Event", "Records", "Run", "Step"}
"""The kernel makes these, so their constructors are its own."""


def modules():
    yield from (graftwork, importlib.import_module("graftwork.testing"))
    yield from map(
        importlib.import_module, ("graftwork_hf", "graftwork_layers", "graftwork_lightning", "graftwork_retrieval")
    )
    for found in pkgutil.walk_packages(importlib.import_module("graftwork_audio").__path__, "graftwork_audio."):
        yield importlib.import_module(found.name)


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
        if parameter.name not in ("self", "cls"):
            yield f"{name}({position}{parameter.name}{'' if parameter.default is parameter.empty else '=…'})"


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in value.model_fields)
    elif inspect.isclass(value):
        if "__init__" in vars(value) and value.__name__ not in HANDED_OVER:
            yield from arguments(name, value.__init__)
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in dict.fromkeys([*fields, *vars(value)]):
            if not member.startswith("_"):
                yield f"{name}.{member}"
                if inspect.isfunction(method := getattr(value, member, None)) or inspect.ismethod(method):
                    yield from arguments(f"{name}.{member}", method)


def flags(name, function):
    (app := typer.Typer(add_completion=False)).command()(function)
    options = (option for parameter in typer.main.get_command(app).params for option in parameter.opts)
    yield from (f"command {name} {option}" for option in options if option.startswith("-"))


def surface():
    for module in modules():
        for name in getattr(module, "__all__", ()):
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"train.{field}" for field in TrainSettings.model_fields)
    for name, command in _COMMANDS.items():
        yield from [f"command {name}", *flags(name, command)]
    registry = get_registry()
    yield from (f"hook {name}" for name in vars(registry.manager.hook) if name.startswith("graftwork_"))
    for kind in registry.kinds:
        for offer in registry.of_kind(kind):
            name, loaded = offer.component.name, offer.load()
            yield f"{kind} {name}"
            if kind == "command":
                yield from flags(name, loaded)
            yield from (f"{kind} {name} --preset {preset}" for preset in getattr(loaded, "presets", ()))
            for group in ("Settings", "PredictOptions", "EvaluateOptions"):
                fields = getattr(getattr(loaded, group, None), "model_fields", ())
                yield from (f"{kind} {name} {group}.{field}" for field in fields)


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | set(surface()))), "utf-8")
