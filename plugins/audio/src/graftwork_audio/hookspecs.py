"""The hook by which other plugins add vocoders."""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_vocoders() -> list[Component]:
    """Offer subclasses of `graftwork_audio.vocoders.Vocoder`, which users choose with `vocoder=NAME`.

    Called once per process, also for `--help`: import nothing heavy.
    """
    return []
