"""The user docs, and the names and flags that the packages offer."""

import importlib
import pkgutil
from pathlib import Path

import typer

from graftwork.cli import _COMMANDS
from graftwork.registry import get_registry

ROOT = Path(__file__).parents[1]


def pages():
    patterns = ("README.md", "docs/**/*.md", "docs/recipes/*.py", "kernel/README.md", "*/*/README.md")
    return {
        page: page.read_text("utf-8")
        for pattern in patterns
        for page in ROOT.glob(pattern)
        if ".venv" not in page.parts
    }


def exported():
    """Each name in an `__all__`, with its module."""
    packages = [path.name for path in ROOT.glob("[pc]*/*/src/graftwork_*")]
    audio = pkgutil.walk_packages(importlib.import_module("graftwork_audio").__path__, "graftwork_audio.")
    for module in map(importlib.import_module, ["graftwork", "graftwork.testing", *packages, *(m.name for m in audio)]):
        yield from ((module, name) for name in getattr(module, "__all__", ()))


def flags():
    """Of each command."""
    commands = dict(_COMMANDS) | {offer.component.name: offer.load() for offer in get_registry().of_kind("command")}
    found = {}
    for name, function in commands.items():
        (app := typer.Typer(add_completion=False)).command()(function)
        found[name] = {option for parameter in typer.main.get_command(app).params for option in parameter.opts}
    return found
