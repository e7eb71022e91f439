"""The settings and options of the task. Those that say how to read the data are the same as for `retrieval`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, Literal

import pydantic

from graftwork import Settings, setting
from graftwork_retrieval import settings as retrieval

BM25 = "bm25"
READING = ("columns", "header", "corpus", "queries", "threshold")


def _as_in(settings: type[Settings], name: str) -> Any:
    return copy.copy(settings.model_fields[name])


class RerankSettings(Settings):
    columns: dict[str, str] = _as_in(retrieval.RetrievalSettings, "columns")
    header: list[str] = _as_in(retrieval.RetrievalSettings, "header")
    corpus: Path | None = _as_in(retrieval.RetrievalSettings, "corpus")
    queries: Path | None = _as_in(retrieval.RetrievalSettings, "queries")
    threshold: float | None = setting(None, "The lowest rating of a relevant pair.", reading=True)
    max_length: int | None = setting(None, "Tokens kept of a query and its passage. null: the base's own.", ge=8)
    dropout: float | None = _as_in(retrieval.RetrievalSettings, "dropout")

    retriever: str = setting(
        BM25, "What finds the candidates: bm25, a retrieval run, or a bi-encoder's name or folder."
    )
    depth: int = setting(20, "How many of its candidates are reranked, and mined from.", ge=1)
    mine: int = setting(3, "Negatives per example and epoch, drawn from those candidates.", ge=0)
    mine_held_out: bool = _as_in(retrieval.RetrievalSettings, "mine_held_out")
    negatives: int | None = setting(4, "Listed negatives per example and epoch, taken in turn. null: all.", ge=0)
    loss: Literal["softmax", "bce"] = setting("softmax", "Over a query's passages; or bce, each pair by itself.")
    validation_queries: int = setting(200, "Queries that validation reranks. `evaluate` takes all.", ge=1)

    @pydantic.field_validator("corpus", "queries", "retriever")
    @classmethod
    def _absolute(cls, name: Any) -> Any:
        """The run may be resumed from another folder."""
        is_path = isinstance(name, Path) or (name not in (None, BM25) and os.path.isdir(name))
        return type(name)(os.path.abspath(name)) if is_path else name


class EvaluateOptions(Settings):
    retriever: str | None = setting(None, "As task.retriever. null: the run's.")
    depth: int | None = setting(None, "As task.depth. null: the run's.", ge=1)
    baselines: bool = setting(True, "Also measure the untrained reranker.")
    columns: dict[str, str] | None = _as_in(retrieval.EvaluateOptions, "columns")
    header: list[str] = _as_in(retrieval.EvaluateOptions, "header")
    corpus: Path | None = _as_in(retrieval.EvaluateOptions, "corpus")
    queries: Path | None = _as_in(retrieval.EvaluateOptions, "queries")
    threshold: float | None = _as_in(retrieval.EvaluateOptions, "threshold")
