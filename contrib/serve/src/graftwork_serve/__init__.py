"""`graftwork serve`."""

from __future__ import annotations

import pluggy

from graftwork import Component, hookimpl
from graftwork_serve import hookspecs

__all__: list[str] = []


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("serve", "Offer a run's predictions, or an index, over HTTP.", "graftwork_serve.command:serve")]
