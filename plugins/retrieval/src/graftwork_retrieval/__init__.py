"""Dense retrieval: the task `retrieval`, and the commands `index`, `search` and `mine`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graftwork import Component, hookimpl

if TYPE_CHECKING:
    from graftwork_retrieval.index.building import build_index
    from graftwork_retrieval.index.searching import Hit, Index

__all__ = ["Hit", "Index", "build_index"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__name__}.index.{'building' if name == 'build_index' else 'searching'}"), name
    )


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("retrieval", "Dense retrieval with a bi-encoder", "graftwork_retrieval.task:Retrieval", rank=10)]


@hookimpl
def graftwork_commands() -> list[Component]:
    return [
        Component("index", "Encode a corpus for search.", "graftwork_retrieval.commands:index"),
        Component("search", "Search an index.", "graftwork_retrieval.commands:search"),
        Component("mine", "Write a run's hard negatives to a file.", "graftwork_retrieval.commands:mine"),
    ]
