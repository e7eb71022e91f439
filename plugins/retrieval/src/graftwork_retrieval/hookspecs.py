"""The hook by which other plugins add layouts of retrieval data."""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_retrieval_layouts() -> list[Component]:
    """Offer subclasses of `graftwork_retrieval.Layout`.

    Called once per process, also for `--help`: import nothing heavy. The layout of the highest rank that recognises
    a file or folder reads it. Those that come with the task rank below 0, so yours is asked first.
    """
    return []
