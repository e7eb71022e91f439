"""The task's settings, and the options of `evaluate` and `predict`."""

from __future__ import annotations

from typing import Annotated, Literal

import pydantic

from graftwork import Settings, UserError, component, setting

Kind = Literal["number", "category", "text", "date", "ignore"]


class ReadingOptions(Settings):
    """What a file may leave open: the names of its columns, and how to read ambiguous numbers and dates."""

    header: list[str] | None = setting(
        None,
        "The column names of a table without a header, in order. Write - to leave a column out, as in "
        "sex,length,-,rings.",
        min_length=1,
        reading=True,
    )
    decimal: Literal["auto", "point", "comma"] = setting(
        "auto", "The decimal mark to assume if the file does not make it clear.", reading=True
    )
    dates: Literal["auto", "day-first", "month-first"] = setting(
        "auto", "How to read a date such as 01/02/2024 if the file does not make it clear.", reading=True
    )


class TabularSettings(ReadingOptions):
    target: str | None = setting(
        None, "The column to predict. By default it is the one named target, label, class or y.", architecture=True
    )
    objective: Literal["auto", "classification", "regression"] = setting(
        "auto",
        "With auto, a numeric target means regression, unless it has at most 20 distinct whole numbers that repeat.",
        architecture=True,
    )
    features: list[str] | None = setting(
        None, "The columns to learn from. By default, all except ids and constant columns.", architecture=True
    )
    kinds: dict[str, Kind] = setting(
        {},
        "Sets a column's kind to number, category, text, date or ignore, as in task.kinds.zip=category.",
        architecture=True,
    )
    periods: dict[str, pydantic.PositiveFloat] = setting(
        {}, "The periods of numeric columns that wrap around, as in task.periods.hour=24.", architecture=True
    )
    limit_outliers: bool = setting(
        True, "Clip outliers in the features, and leave rows whose target is an outlier out of the loss."
    )
    min_count: int = setting(
        2, "Categories and words that occur fewer times than this in training are treated as unknown.", ge=1
    )
    max_vocabulary: int = setting(50_000, "The maximum number of categories to learn, and likewise of words.", ge=1)
    max_length: int = setting(256, "How many words of a text cell are kept.", ge=1)
    hidden: list[Annotated[int, pydantic.Field(ge=2)]] = setting(
        [128, 128], "The widths of the hidden layers. An empty list gives a linear model.", architecture=True
    )
    embedding_width: int = setting(16, "The size of a category's or a word's embedding.", architecture=True, ge=1)
    activation: str = setting(
        "relu", "The activation of the hidden layers. See `graftwork list activations`.", architecture=True
    )
    initializer: str = setting(
        "xavier_uniform", "The initializer of the hidden weights. See `graftwork list initializers`."
    )
    initializer_arguments: dict[str, float] = setting({}, "As in task.initializer_arguments.gain=2.")
    dropout: float = setting(0.1, "Dropout after each hidden layer.", ge=0, lt=1)
    l1: float = setting(0.0, "The strength of the L1 penalty on the trainable weights.", ge=0)
    l2: float = setting(0.0, "The strength of the L2 penalty on the trainable weights.", ge=0)

    @pydantic.field_validator("activation", "initializer")
    @classmethod
    def _is_offered(cls, name: str, info: pydantic.ValidationInfo) -> str:
        try:
            component(str(info.field_name), name)
        except UserError as error:
            raise UserError(f"task.{info.field_name}: {error}") from error
        return name
