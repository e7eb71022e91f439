"""The settings and options of the task."""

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


class EncoderSettings(Settings):
    """How data is read, and what the bi-encoder is: the model that is trained, or the teacher of a static one."""

    columns: dict[str, str] = setting(
        {},
        "Other column names: task.columns.query=…, .positive, .negative, .grade, .score, .teacher, .split; "
        "of documents, .id, .title, .text. "
        "The fields that .query_extra and .document_extra name are appended to the text.",
        reading=True,
    )
    header: list[str] = setting(
        [], "The columns of a list without a header: query,positive,negative. - skips one.", reading=True
    )
    corpus: Path | None = setting(
        None, "A file or folder of documents, for data that has none, or names them by id or by file.", reading=True
    )
    queries: Path | None = setting(None, "A file of queries, for data that names them by id.", reading=True)
    threshold: float | None = setting(
        None, "The lowest rating of a relevant pair. null: ratings are learned as they are (CoSENT).", reading=True
    )
    made_up_queries: int = setting(3072, "How many to make where the data has none; at most 8 a passage.", ge=2)
    generator: str | None = setting(None, "A language model that writes those queries. null: spans of the passages.")
    generator_url: str | None = setting(
        None,
        "An OpenAI-compatible server that runs task.generator, such as http://localhost:11434/v1. It is sent your "
        "passages, and any key in the environment variable GRAFTWORK_GENERATOR_KEY.",
    )
    generator_prompt: str | None = setting(None, "What it is asked, with {passage}. null: one that suits its kind.")
    max_length: int | None = setting(None, "Tokens kept of a document. null: the base's own.", ge=4)
    query_length: int | None = setting(
        None, "Tokens kept of a query. null: the base's own, else as of a document.", ge=4
    )

    query_prefix: str | None = setting(None, "Put before each query. null: the base's own.", architecture=True)
    document_prefix: str | None = setting(None, "Put before each document. null: the base's own.", architecture=True)
    pooling: Pooling | None = setting(None, "How token states become one vector. null: the base's.", architecture=True)
    separate_towers: bool = setting(False, "Give queries and documents an encoder each.", architecture=True)
    layer_norm: bool = setting(False, "Add a LayerNorm after pooling, and after the projection.", architecture=True)
    projection: int | None = setting(None, "Add a linear map to this width.", architecture=True, ge=1)
    similarity: Literal["cosine", "dot"] | None = setting(None, "null: the base's, else cosine.", architecture=True)
    monitor: str = setting("ndcg@10", "The figure that picks the best checkpoint: MEASURE@DEPTH, spearman, loss.")
    validation_documents: int = setting(
        20_000, "Documents that validation searches besides the relevant ones. `evaluate` searches all.", ge=0
    )

    @pydantic.field_validator("corpus", "queries")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.abspath(path))  # the run may be resumed from another folder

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
    layer_norm_lr: float | None = setting(None, "The rate of those LayerNorms. null: the optimizer's.", gt=0)
    embedding_lr: float | None = setting(None, "The rate of the token embeddings. null: the optimizer's.", gt=0)
    dropout: float | None = setting(None, "Every dropout rate of the encoder. null: the base's.", ge=0, lt=1)

    temperature: float | None = setting(None, "Divides scores. null: 0.05 for cosine (e5: 0.01), 1 for dot.", gt=0)
    matryoshka: list[pydantic.PositiveInt] = setting([], "Also train these leading widths of the vector: [64,128].")
    negatives: int | None = setting(None, "Listed negatives per example and epoch, taken in turn. null: all.", ge=0)
    mine: int = setting(0, "Hard negatives per query, mined anew before each epoch.", ge=0)
    mine_depth: int = setting(100, "How far down each query's ranking mining looks.", ge=1)
    mine_probability: float = setting(1.0, "The chance that a query gets its mined negatives in an epoch.", ge=0, le=1)
    mine_margin: float | None = setting(
        None, "Mine only what scores this far below the query's best positive; the rest may be unlabelled positives."
    )
    mine_held_out: bool = setting(False, "Also mine documents that are relevant only to validation or test queries.")

    teacher: str | None = setting(None, "A cross-encoder or a rerank run to distil from. null: scores in the data.")
    teacher_weight: float = setting(1.0, "Of the KL divergence from the teacher, beside the contrastive loss.", ge=0)
    teacher_temperature: float = setting(1.0, "Divides the teacher's scores.", gt=0)

    _teacher_is_absolute = pydantic.field_validator("teacher")(_absolute_if_a_folder)


class PredictOptions(Settings):
    side: Literal["query", "document"] | None = setting(
        None, "Which tower and prefix. null: by the text's own prefix, else by its field: `text`, `query`, `document`."
    )
    dimensions: int | None = setting(None, "Keep only the leading dimensions.", ge=1)


class EvaluateOptions(Settings):
    depths: list[pydantic.PositiveInt] = setting([1, 10, 100], "The depths of each measure.", min_length=1)
    baselines: bool = setting(True, "Also measure the untrained base, BM25 and, given validation data, their hybrid.")
    dimensions: int | None = setting(None, "Keep only the leading dimensions.", ge=1)
    columns: dict[str, str] | None = setting(None, "As task.columns, for this data. null: the run's, where they fit.")
    header: list[str] = setting([], "As task.header. Empty: the run's, where this data has no header.")
    corpus: Path | None = setting(None, "As task.corpus. null: the run's, else the data's own.")
    queries: Path | None = setting(None, "As task.queries. null: the run's, else the data's own.")
    threshold: float | None = setting(None, "As task.threshold. null: the run's.")
    trec_run: Path | None = setting(None, "Write the rankings to this new file, in TREC's format.")
