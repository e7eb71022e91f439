"""`graftwork sweep`."""

from __future__ import annotations

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("sweep", "Train over a grid of settings, or search them.", "graftwork_sweep.command:sweep")]
