"""`graftwork serve`."""

from __future__ import annotations

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("serve", "Offer a run's predictions over HTTP.", "graftwork_serve.command:serve")]
