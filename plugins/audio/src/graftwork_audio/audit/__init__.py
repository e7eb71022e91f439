"""`graftwork audit`: find the clips that would harm a voice. This module only offers the command."""

from __future__ import annotations

from graftwork import Component, hookimpl


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("audit", "Find the clips that would harm a voice.", "graftwork_audio.audit.command:audit")]
