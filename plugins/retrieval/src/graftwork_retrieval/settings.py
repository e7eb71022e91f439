"""The settings and options of `retrieval`. The other two tasks share some of them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal, Self

import pydantic

from graftwork import Settings, UserError, setting

MEASURES = ("ndcg", "mrr", "map", "recall", "precision")
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def _absolute_if_a_folder(name: str | None) -> str | None:
    return os.path.abspath(name) if name and os.path.isdir(name) else name or None


class DataSettings(Settings):
    """How the data is read. All three tasks have these."""

    columns: dict[str, str] = setting(
        {},
        "Names the columns if they are not recognised: task.columns.query=NAME, .positive, "
        ".negative, .grade, .score, .teacher, .split; "
        "and for documents, .id, .title and .text. "
        "The fields that .query_extra and .document_extra name are appended to the text.",
        reading=True,
    )
    header: list[str] = setting(
        [],
        "The columns of a file without a header, such as query,positive,negative. Write - to skip a column.",
        reading=True,
    )
    corpus: Path | None = setting(
        None,
        "A file or folder of documents to search. It is needed if the data refers to documents by id or file name.",
        reading=True,
    )
    queries: Path | None = setting(None, "A file of queries, for data that refers to queries by id.", reading=True)
    threshold: float | None = setting(
        None,
        "The lowest rating at which a pair counts as relevant. "
        "By default, the model learns the order of the ratings (CoSENT).",
        reading=True,
    )

    @pydantic.field_validator("corpus", "queries")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.abspath(path))  # the run may be resumed from another folder


class EncoderSettings(DataSettings):
    """Describes the bi-encoder: the model that is trained, or the teacher of a static model."""

    made_up_queries: int = setting(
        3072, "How many synthetic queries to create when the data has only documents. A passage gets at most 8.", ge=2
    )
    generator: str | None = setting(
        None, "A language model that writes the synthetic queries. By default, they are spans of the passages."
    )
    generator_url: str | None = setting(
        None,
        "An OpenAI-compatible server that runs task.generator, such as http://localhost:11434/v1. It is sent your "
        "passages, and any key in the environment variable GRAFTWORK_GENERATOR_KEY.",
    )
    generator_prompt: str | None = setting(
        None, "The generator's prompt, which must contain {passage}. By default, one that suits the kind of model."
    )
    max_length: int | None = setting(
        None, "Documents are truncated to this many tokens. By default, the base model's limit.", ge=4
    )
    query_length: int | None = setting(
        None,
        "Queries are truncated to this many tokens. "
        "By default, the base model's limit for queries, or else the limit for documents.",
        ge=4,
    )

    query_prefix: str | None = setting(
        None, "Text to put before each query. By default, the base model's query prompt.", architecture=True
    )
    document_prefix: str | None = setting(
        None, "Text to put before each document. By default, the base model's document prompt.", architecture=True
    )
    pooling: Pooling | None = setting(
        None, "How token states are pooled into one embedding. By default, as in the base model.", architecture=True
    )
    separate_towers: bool = setting(False, "Use separate encoders for queries and documents.", architecture=True)
    layer_norm: bool = setting(False, "Add a LayerNorm after pooling, and after the projection.", architecture=True)
    projection: int | None = setting(None, "Add a linear projection to this many dimensions.", architecture=True, ge=1)
    similarity: Literal["cosine", "dot"] | None = setting(
        None,
        "How embeddings are compared. By default, as the base model specifies, or else by cosine.",
        architecture=True,
    )
    monitor: str = setting(
        "ndcg@10", "The metric that selects the best checkpoint: a ranking metric such as recall@100, spearman or loss."
    )
    validation_documents: int = setting(
        20_000,
        "How many documents validation searches in addition to the relevant ones. `evaluate` searches all of them.",
        ge=0,
    )

    _generator_is_absolute = pydantic.field_validator("generator")(_absolute_if_a_folder)

    @pydantic.field_validator("generator_url")
    @classmethod
    def _holds_no_key(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise UserError(  # pydantic would repeat the value
                "give an address such as http://localhost:11434/v1. It is stored with the run, so put any key "
                "in the environment variable GRAFTWORK_GENERATOR_KEY.",
                place="task.generator_url",
            )
        return url or None

    @pydantic.model_validator(mode="after")
    def _names_the_servers_model(self) -> Self:
        if self.generator_url and not self.generator:
            raise ValueError("generator_url needs the name of the server's model. Add task.generator=NAME")
        return self

    @pydantic.field_validator("generator_prompt")
    @classmethod
    def _has_a_passage(cls, prompt: str | None) -> str | None:
        if prompt is not None and "{passage}" not in prompt:
            raise ValueError("write {passage} where the passage belongs")
        return prompt

    @pydantic.field_validator("monitor")
    @classmethod
    def _known_measure(cls, name: str) -> str:
        if not re.fullmatch(rf"loss|spearman|({'|'.join(MEASURES)})@[1-9]\d*", name):
            raise ValueError(f"choose loss, spearman, or one of {', '.join(MEASURES)} with a depth, such as recall@100")
        return name


class RetrievalSettings(EncoderSettings):
    layer_norm_lr: float | None = setting(
        None, "The learning rate of the layers that task.layer_norm adds. By default, optimizer.lr.", gt=0
    )
    embedding_lr: float | None = setting(
        None, "The learning rate of the token embeddings. If unset, they use optimizer.lr.", gt=0
    )
    dropout: float | None = setting(
        None, "Overrides every dropout probability in the encoder. If unset, the base model's are kept.", ge=0, lt=1
    )

    temperature: float | None = setting(
        None,
        "The loss divides similarities by this. "
        "By default, 0.05 for cosine (0.01 for e5 models) and 1 for dot product.",
        gt=0,
    )
    matryoshka: list[pydantic.PositiveInt] = setting(
        [], "Also train embeddings that are truncated to these numbers of dimensions, such as [64,128]."
    )
    negatives: int | None = setting(
        None,
        "How many of an example's listed negatives to use in each epoch, in rotation. By default, all of them.",
        ge=0,
    )
    mine: int = setting(0, "How many hard negatives to mine for each query before each epoch.", ge=0)
    mine_depth: int = setting(100, "Negatives are mined from this many top results of each query.", ge=1)
    mine_probability: float = setting(
        1.0, "The probability that a query gets its mined negatives in an epoch.", ge=0, le=1
    )
    mine_margin: float | None = setting(
        None,
        "Mine only passages that score at least this far below the query's best positive, since "
        "closer ones may be unlabelled positives.",
    )
    mine_held_out: bool = setting(False, "Also mine documents that are relevant only to validation or test queries.")

    teacher: str | None = setting(
        None, "A cross-encoder or a rerank run to distil from. By default, any teacher scores in the data are used."
    )
    teacher_weight: float = setting(
        1.0, "The weight of the distillation loss (KL divergence), relative to the contrastive loss.", ge=0
    )
    teacher_temperature: float = setting(1.0, "The teacher's scores are divided by this before the softmax.", gt=0)

    _teacher_is_absolute = pydantic.field_validator("teacher")(_absolute_if_a_folder)


class PredictOptions(Settings):
    side: Literal["query", "document"] | None = setting(
        None,
        "Whether to encode texts as queries or as documents. "
        "By default, the field's name decides, and a `text` is a query unless it starts with the document prefix.",
    )
    dimensions: int | None = setting(None, "Truncate embeddings to this many dimensions.", ge=1)


class EvaluateOptions(Settings):
    depths: list[pydantic.PositiveInt] = setting(
        [1, 10, 100], "The cutoffs k at which each ranking metric is computed.", min_length=1
    )
    baselines: bool = setting(
        True, "Also evaluate the base model, BM25 and, if there is validation data, a hybrid of the run and BM25."
    )
    dimensions: int | None = setting(None, "Truncate embeddings to this many dimensions.", ge=1)
    columns: dict[str, str] | None = setting(
        None, "Like task.columns, for this data. By default, the run's column names are used where this data has them."
    )
    header: list[str] = setting(
        [], "Like task.header. By default, the run's setting is used if this data has no header."
    )
    corpus: Path | None = setting(
        None, "Like task.corpus. By default, the run's corpus, or else the one that comes with the data."
    )
    queries: Path | None = setting(
        None, "Like task.queries. By default, the run's file, or else the one that comes with the data."
    )
    threshold: float | None = setting(None, "Like task.threshold. By default, the run's value.")
    trec_run: Path | None = setting(None, "Write the rankings to this new file, in TREC's format.")
