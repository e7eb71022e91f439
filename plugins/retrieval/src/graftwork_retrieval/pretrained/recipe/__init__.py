"""The recipe: how a text becomes an embedding. It is read from the base model once, and stored with the run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import pydantic

from graftwork import Assets, UserError
from graftwork_retrieval.settings import EncoderSettings

Side = Literal["query", "document"]
SIDES: tuple[Side, Side] = ("query", "document")

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""The older config key of each pooling mode in sentence-transformers. Several modes are concatenated in this order."""
ASSET = "recipe"
CHARACTERS_PER_TOKEN = 64
"""Texts are shortened to this many characters per token before tokenizing, so that a huge text cannot take long."""


@dataclass(frozen=True)
class Stage:
    """A step that follows pooling: a sentence-transformers module, or `Truncate`."""

    kind: str
    folder: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """How to apply the tokenizer's chat template. The text is the user's turn, and the prefix is the system's."""

    structured: bool
    """Whether the template wants a list of parts as a turn's content, and not a string."""
    options: dict[str, Any]
    keeps_ending: bool
    """Whether a truncated text still ends with the template's closing tokens."""


@dataclass(frozen=True)
class Adapted:
    """The model that a PEFT adapter adapts, pinned by its hub revision or by a hash of its folder."""

    name: str
    revision: str | None
    sha256: str | None


@dataclass(frozen=True)
class TowerRecipe:
    folder: str
    max_length: int
    positions: int
    """The most tokens that the encoder can take."""
    prefix: str = ""
    lower_case: bool = False
    pooling: tuple[str, ...] = ("mean",)
    pools_prefix: bool = True
    stages: list[Stage] = field(default_factory=list)
    chat: Chat | None = None
    adapted: Adapted | None = None

    def with_length(self, length: int, setting: str) -> TowerRecipe:
        if length > self.positions:
            raise UserError(f"{setting}: the base model has only {self.positions} positions, not {length}. Lower it.")
        return replace(self, max_length=length)


@dataclass(frozen=True)
class Recipe:
    towers: dict[Side, TowerRecipe]
    separate: bool
    """Whether each side has a tower of its own."""
    cosine: bool
    cosine_temperature: float = 0.05
    shares_encoder: bool = False
    """Whether separate towers share the encoder, and differ only after it."""
    limits_queries: bool = False
    """Whether the base model has its own length limit for queries, which `task.max_length` does not raise."""

    def save(self, assets: Assets) -> None:
        assets.save(ASSET, asdict(self))

    @classmethod
    def load(cls, assets: Assets) -> Recipe:
        return pydantic.TypeAdapter(cls).validate_python(assets.load(ASSET))

    def with_prefix(self, side: Side, prefix: str) -> Recipe:
        return replace(self, towers=self.towers | {side: replace(self.towers[side], prefix=prefix)})

    def with_settings(self, settings: EncoderSettings) -> Recipe:
        """Apply the user's settings, which override what the base model specifies."""
        query = self.towers["query"]
        document = self.towers["document"]
        if settings.max_length:
            document = document.with_length(settings.max_length, "task.max_length")
        if settings.query_length:
            query = query.with_length(settings.query_length, "task.query_length")
        elif settings.max_length and not (self.limits_queries and query.max_length < settings.max_length):
            query = query.with_length(settings.max_length, "task.max_length")
        if settings.pooling:
            query, document = (replace(tower, pooling=(settings.pooling,)) for tower in (query, document))
        if settings.query_prefix is not None:
            query = replace(query, prefix=settings.query_prefix)
        if settings.document_prefix is not None:
            document = replace(document, prefix=settings.document_prefix)
        return replace(
            self,
            towers={"query": query, "document": document},
            separate=self.separate or settings.separate_towers,
            shares_encoder=self.shares_encoder and not settings.separate_towers,
            cosine=self.cosine if settings.similarity is None else settings.similarity == "cosine",
        )
