"""Dense retrieval: the task `retrieval`, and the commands `index`, `search` and `mine`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graftwork import Component, hookimpl
from graftwork_retrieval import hookspecs

if TYPE_CHECKING:
    import pluggy

    from graftwork_retrieval.data.layout import Judged, Layout, Passage
    from graftwork_retrieval.index.building import build_index
    from graftwork_retrieval.index.searching import Hit, Index

__all__ = ["Hit", "Index", "Judged", "Layout", "Passage", "build_index"]

_MODULES = {
    "Hit": "index.searching",
    "Index": "index.searching",
    "Judged": "data.layout",
    "Layout": "data.layout",
    "Passage": "data.layout",
    "build_index": "index.building",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("retrieval", "Dense retrieval with a bi-encoder", "graftwork_retrieval.task:Retrieval", rank=10)]


@hookimpl
def graftwork_retrieval_layouts() -> list[Component]:
    own = "graftwork_retrieval.layouts"
    return [
        Component("folder", "BEIR, MTEB, MS MARCO, or a file for each split", f"{own}.folder:Folder", rank=-10),
        Component("squad", "SQuAD's JSON", f"{own}.squad:Squad", rank=-20),
        Component("llamaindex", "LlamaIndex's fine-tuning JSON", f"{own}.llamaindex:LlamaIndex", rank=-20),
        Component("trec", "Judgments without a header", f"{own}.id_lists:TrecJudgments", rank=-30),
        Component("id-tuples", "Pairs or triples of ids without a header", f"{own}.id_lists:IdTuples", rank=-40),
        Component("nested", "Rows inside one field, such as `set`", f"{own}.nested:Nested", rank=-50),
        Component("judgments", "A table of query id, document id and grade", f"{own}.judgments:Judgments", rank=-60),
        Component("table", "A query with its passages in each row", f"{own}.table:Table", rank=-100),
    ]


@hookimpl
def graftwork_commands() -> list[Component]:
    return [
        Component("index", "Encode a corpus for search.", "graftwork_retrieval.commands:index"),
        Component("search", "Search an index.", "graftwork_retrieval.commands:search"),
        Component("mine", "Write a run's hard negatives to a file.", "graftwork_retrieval.commands:mine"),
    ]
