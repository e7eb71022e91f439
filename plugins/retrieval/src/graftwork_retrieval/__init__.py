"""Dense retrieval: the tasks `retrieval`, `rerank` and `static`, and the commands `index`, `search` and `mine`.

The names in `__init__.pyi` are the public ones. Each is imported on first use, so that finding this plugin
loads no torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import lazy_loader
import pluggy

from graftwork import Component, hookimpl
from graftwork_retrieval import hookspecs

# lazy_loader's `__dir__` is left out: pluggy finds the hooks with `dir`, and would import every name it lists.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [
        Component("retrieval", "Dense retrieval with a bi-encoder", "graftwork_retrieval.task:Retrieval", rank=10),
        Component("rerank", "Reranking with a cross-encoder", "graftwork_retrieval.rerank.task:Rerank"),
        Component("static", "Static embeddings, distilled from a bi-encoder", "graftwork_retrieval.static.task:Static"),
    ]


@hookimpl
def graftwork_retrieval_layouts() -> list[Component]:
    package = "graftwork_retrieval.layouts"
    return [
        Component("documents", "Documents without queries", f"{package}.unlabelled:Unlabelled", rank=-5),
        Component("folder", "BEIR, MTEB, MS MARCO, or a file for each split", f"{package}.folder:Folder", rank=-10),
        Component("squad", "SQuAD's JSON", f"{package}.squad:Squad", rank=-20),
        Component("llamaindex", "LlamaIndex's fine-tuning JSON", f"{package}.llamaindex:LlamaIndex", rank=-20),
        Component(
            "trec", "Relevance judgments (qrels) without a header", f"{package}.id_lists:TrecJudgments", rank=-30
        ),
        Component("id-tuples", "Pairs or triples of ids without a header", f"{package}.id_lists:IdTuples", rank=-40),
        Component("nested", "Rows inside one field, such as `set`", f"{package}.nested:Nested", rank=-50),
        Component(
            "judgments", "A table of query id, document id and grade", f"{package}.judgments:Judgments", rank=-60
        ),
        Component("questions", "Questions that name a file or a passage", f"{package}.questions:Questions", rank=-70),
        Component("table", "A query with its passages in each row", f"{package}.table:Table", rank=-100),
    ]


@hookimpl(optionalhook=True)
def graftwork_searchers() -> list[Component]:
    return [Component("index", "A folder made by `graftwork index`", "graftwork_retrieval.index.serving:IndexSearcher")]


@hookimpl
def graftwork_command_for(name: str, folder: Path) -> Callable[..., None] | None:
    if not os.path.isfile(folder / "index.json"):
        return None
    from graftwork_retrieval import index_commands

    return {"evaluate": index_commands.evaluate, "export": index_commands.export}.get(name)


@hookimpl
def graftwork_commands() -> list[Component]:
    return [
        Component("index", "Encode a corpus for search.", "graftwork_retrieval.commands:index"),
        Component("search", "Search an index.", "graftwork_retrieval.commands:search"),
        Component("mine", "Write a run's hard negatives to a file.", "graftwork_retrieval.commands:mine"),
    ]
