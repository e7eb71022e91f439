"""The hooks that a plugin may implement.

A plugin is a module named in the entry-point group `graftwork`. It is imported for `--help` too,
so it imports nothing heavy: it offers components by name, and their code is imported when chosen.
If an offering hook raises or returns something else, `graftwork doctor` names the plugin and the
cause, and the other plugins go on working. Hooks are called through pluggy: `tryfirst`, `trylast` and wrappers
work as its documentation says.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import pluggy

from graftwork.events import Event

hookspec = pluggy.HookspecMarker("graftwork")
hookimpl = pluggy.HookimplMarker("graftwork")


@dataclass(frozen=True)
class Component:
    """Something a plugin offers. A name offered twice is an error that names both plugins."""

    name: str
    summary: str
    target: str
    """`module:attribute`, imported when the component is first chosen."""
    rank: int = 0
    """Where the user names none (`device=auto`, `graftwork demo`), the highest rank is tried first."""


@hookspec
def graftwork_tasks() -> list[Component]:
    """Offer subclasses of `Task`: what to learn."""


@hookspec
def graftwork_adapters() -> list[Component]:
    """Offer subclasses of `Adapter`: which weights learn."""


@hookspec
def graftwork_optimizers() -> list[Component]:
    """Offer subclasses of `Optimizer`: how the weights are updated."""


@hookspec
def graftwork_schedules() -> list[Component]:
    """Offer subclasses of `Schedule`: how the learning rate changes."""


@hookspec
def graftwork_devices() -> list[Component]:
    """Offer subclasses of `Device`: where the work is done."""


@hookspec
def graftwork_strategies() -> list[Component]:
    """Offer subclasses of `Strategy`: how several processes share the work."""


@hookspec
def graftwork_storages() -> list[Component]:
    """Offer subclasses of `Storage`: how frozen weights are kept. The names are the values of `train.frozen`."""


@hookspec
def graftwork_formats() -> list[Component]:
    """Offer subclasses of `Format`: kinds of record file. First-party formats have ranks below 0."""


@hookspec(firstresult=True)
def graftwork_unpack(path: Path, raw: BufferedReader) -> AbstractContextManager[IO[bytes]] | None:
    """If a data file is compressed in a way that you know, open its content. Look with `raw.peek`."""


@hookspec(firstresult=True)
def graftwork_encoding(file: Any) -> str | None:
    """The text encoding of an `InputFile`. Without an answer it is UTF-8."""


@hookspec(firstresult=True)
def graftwork_shards(path: Path) -> dict[Path, str | None] | None:
    """If a folder or a pattern stands for one table, return its files, each with its split or `None`."""


@hookspec(firstresult=True)
def graftwork_estimate_memory(job: Any) -> int | None:
    """For `graftwork check`: the bytes that an `Outline` needs on one device. Raise `UserError` if it cannot fit."""


@hookspec
def graftwork_model_loaded(model: Any) -> None:
    """A model is ready for inference: a run's, or one that `graftwork.model_loaded` was given, such as a vocoder."""


@hookspec
def graftwork_commands() -> list[Component]:
    """Offer subcommands. A target is a function in Typer's style, imported when it is run."""


@hookspec(firstresult=True)
def graftwork_command_for(name: str, folder: Path) -> Any:
    """Take over the command `evaluate` or `export` for a folder that is not a run. Return a Typer-style function."""


@hookspec
def graftwork_event(event: Event) -> None:
    """Observe a run, in its first process. An observer that raises is warned about and dropped."""


@hookspec(historic=True)
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    """Add extension points with `manager.add_hookspecs(module)`, before any component is collected.

    A hook `graftwork_KINDs()` without arguments offers components like the ones above, and
    `graftwork.component("KIND", name)` loads one of them.
    """
