"""`graftwork cut`: from long recordings to a corpus. This module only offers the command."""

from __future__ import annotations

from graftwork import Component, hookimpl


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("cut", "Cut long recordings into a speech corpus.", "graftwork_audio.cutting.command:cut")]
