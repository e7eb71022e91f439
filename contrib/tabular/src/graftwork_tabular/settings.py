"""The task's settings, and the options of `evaluate` and `predict`."""

from __future__ import annotations

from typing import Annotated, Literal

import pydantic

from graftwork import Settings, UserError, component, setting

Kind = Literal["number", "category", "text", "date", "ignore"]


class ReadingOptions(Settings):
    """What a file may not say itself: its columns' names, and how to take a cell that can be read in two ways."""

    header: list[str] | None = setting(
        None,
        "The columns of a table that has no header, in order; - leaves one out: sex,length,-,rings.",
        min_length=1,
        reading=True,
    )
    decimal: Literal["auto", "point", "comma"] = setting(
        "auto", "The decimal mark, where the file does not show it.", reading=True
    )
    dates: Literal["auto", "day-first", "month-first"] = setting(
        "auto", "How to read 01/02/2024, where the file does not show it.", reading=True
    )


class TabularSettings(ReadingOptions):
    target: str | None = setting(
        None, "The column to predict. null: the one named target, label, class or y.", architecture=True
    )
    objective: Literal["auto", "classification", "regression"] = setting(
        "auto", "auto: regression for numbers, unless they are at most 20 whole ones that repeat.", architecture=True
    )
    features: list[str] | None = setting(
        None, "The columns to learn from. null: all but ids and constants.", architecture=True
    )
    kinds: dict[str, Kind] = setting(
        {}, "A column's kind, as in task.kinds.zip=category: number, category, text, date, ignore.", architecture=True
    )
    periods: dict[str, pydantic.PositiveFloat] = setting(
        {}, "Numbers that wrap around, as in task.periods.hour=24.", architecture=True
    )
    limit_outliers: bool = setting(
        True, "Clip numbers that lie far from all others, and leave rows with such a target out of the loss."
    )
    min_count: int = setting(2, "Categories and words that are rarer in training count as unknown.", ge=1)
    max_vocabulary: int = setting(50_000, "The most categories, and the most words, that are learned.", ge=1)
    max_length: int = setting(256, "Words kept of a text cell.", ge=1)
    hidden: list[Annotated[int, pydantic.Field(ge=2)]] = setting(
        [128, 128], "Widths of the hidden layers; []: a linear model.", architecture=True
    )
    embedding_width: int = setting(16, "Width of a category or a word.", architecture=True, ge=1)
    activation: str = setting("relu", "One of `graftwork list activations`.", architecture=True)
    initializer: str = setting("xavier_uniform", "Of the hidden weights; one of `graftwork list initializers`.")
    initializer_arguments: dict[str, float] = setting({}, "As in task.initializer_arguments.gain=2.")
    dropout: float = setting(0.1, "Dropout after each hidden layer.", ge=0, lt=1)
    l1: float = setting(0.0, "Penalty on the sum of the trainable weights' sizes.", ge=0)
    l2: float = setting(0.0, "Penalty on the sum of their squares.", ge=0)

    @pydantic.field_validator("activation", "initializer")
    @classmethod
    def _is_offered(cls, name: str, info: pydantic.ValidationInfo) -> str:
        try:
            component(str(info.field_name), name)
        except UserError as error:
            raise UserError(f"task.{info.field_name}: {error}") from error
        return name
