"""The hook by which other plugins add layouts of retrieval data."""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_retrieval_layouts() -> list[Component]:
    """Return components that name subclasses of `graftwork_retrieval.Layout`.

    Called once per process, also for `--help`: import nothing heavy. The layout of the highest rank that recognises
    a file or folder reads it. The built-in layouts rank below 0, so yours is tried first.
    """
    return []
