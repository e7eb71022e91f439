"""`graftwork serve`."""

from __future__ import annotations

import weakref
from typing import Any

import pluggy

from graftwork import Component, hookimpl
from graftwork_serve import hookspecs

__all__: list[str] = []

loaded_models = weakref.WeakSet[Any]()
"""The models in this process. The server can pause a call just before any of their modules runs."""


@hookimpl
def graftwork_model_loaded(model: Any) -> None:
    loaded_models.add(model)


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("serve", "Serve a run's predictions, or an index, over HTTP.", "graftwork_serve.command:serve")]
