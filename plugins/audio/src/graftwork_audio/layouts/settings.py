"""The settings that say how to read a corpus."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import pydantic

from graftwork import Settings, setting
from graftwork_audio.layouts.columns import stated_columns

AbsolutePath = Annotated[Path, pydantic.AfterValidator(lambda path: path.expanduser().absolute())]
"""The type of a path setting that must still work when the run is resumed from another working directory."""


class CorpusSettings(Settings):
    """A base class for a speech task's settings."""

    layout: str = setting(
        "auto",
        "The columns of a list without a header, in order, such as path,text,speaker. Write skip for an unused column. "
        "plain is short for path,text; speakers for path,speaker,text; and ljspeech for path,raw,text.",
        reading=True,
    )
    columns: dict[str, str] = setting(
        {}, "Which column of a table or JSON file has each role, such as task.columns.text=sentence.", reading=True
    )
    ignore_speakers: bool = setting(False, "Read the corpus as if it named no speakers.", reading=True)
    leave_out: AbsolutePath | None = setting(
        None,
        "A list from `graftwork audit`, such as audit/flagged.jsonl. The clips that it lists are left out.",
        reading=True,
    )

    @pydantic.field_validator("layout", mode="before")
    @classmethod
    def _names_columns(cls, layout: Any) -> Any:
        if isinstance(layout, list):  # as a config file may have it
            layout = ",".join(map(str, layout))
        if isinstance(layout, str) and layout != "auto":
            stated_columns(layout)
        return layout
