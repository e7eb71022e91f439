"""The settings and options of `rerank`. Those for reading data are the same as for `retrieval`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, Literal

import pydantic

from graftwork import Settings, setting
from graftwork_retrieval import settings as retrieval

BM25 = "bm25"


def _same_as(settings: type[Settings], name: str) -> Any:
    return copy.copy(settings.model_fields[name])


class RerankSettings(retrieval.DataSettings):
    threshold: float | None = setting(None, "The lowest rating at which a pair counts as relevant.", reading=True)
    max_length: int | None = setting(
        None,
        "A query and its passage together are truncated to this many tokens. By default, the base model's limit.",
        ge=8,
    )
    dropout: float | None = _same_as(retrieval.RetrievalSettings, "dropout")

    retriever: str = setting(
        BM25, "The retriever that finds the candidates: bm25, a retrieval run, or a bi-encoder's name or folder."
    )
    depth: int = setting(
        20, "How many of the retriever's top results are reranked. Negatives are also mined from these.", ge=1
    )
    mine: int = setting(
        3, "How many negatives to sample from the retriever's results for each example in each epoch.", ge=0
    )
    mine_held_out: bool = _same_as(retrieval.RetrievalSettings, "mine_held_out")
    negatives: int | None = setting(
        4,
        "How many of an example's listed negatives to use in each epoch, in rotation. "
        "Set it to null to use all of them.",
        ge=0,
    )
    loss: Literal["softmax", "bce"] = setting(
        "softmax", "softmax is cross-entropy over a query's passages; bce is binary cross-entropy on each pair."
    )
    validation_queries: int = setting(200, "How many queries validation uses. `evaluate` uses all of them.", ge=1)

    @pydantic.field_validator("retriever")
    @classmethod
    def _absolute_folder(cls, name: str) -> str:
        """The run may be resumed from another folder."""
        return os.path.abspath(name) if name != BM25 and os.path.isdir(name) else name


class EvaluateOptions(Settings):
    retriever: str | None = setting(None, "Like task.retriever. By default, the run's value.")
    depth: int | None = setting(None, "Like task.depth. By default, the run's value.", ge=1)
    baselines: bool = setting(True, "Also evaluate the reranker as it was before training.")
    columns: dict[str, str] | None = _same_as(retrieval.EvaluateOptions, "columns")
    header: list[str] = _same_as(retrieval.EvaluateOptions, "header")
    corpus: Path | None = _same_as(retrieval.EvaluateOptions, "corpus")
    queries: Path | None = _same_as(retrieval.EvaluateOptions, "queries")
    threshold: float | None = _same_as(retrieval.EvaluateOptions, "threshold")
