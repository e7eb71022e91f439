"""Which documents `index` reads: those that the user names, or those that the index remembers."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork import Source, UserError
from graftwork_retrieval.index.locations import is_at, located, places
from graftwork_retrieval.index.stored import Generation

log = logging.getLogger("graftwork")

Data = Any
"""A path, or whatever else `graftwork.train` takes: a list, a DataFrame, a Dataset."""


@dataclass(frozen=True)
class Reading:
    source: Source
    options: dict[str, Any]
    """`columns`, `header` and `follow_links`."""
    for_manifest: dict[str, Any]
    is_same_place: bool
    """Whether the old index was read from here, so that a changed file is an edit of the one that it holds."""
    is_guessed: bool = False
    """Whether the path was found beside an index that has moved. It may then hold unrelated documents."""


def find_data(data: Data, options: dict[str, Any], old: Generation | None, is_update: bool, out: Path) -> Reading:
    stored = (old.manifest["data"] if old else None) or {}
    remembered = places(stored, out)
    is_given_by_user = data is not None
    if not is_given_by_user:
        data = next((place for place in remembered if os.path.exists(place)), None)
        if data is None:
            cause = f"they are not at {remembered[0]}" if remembered else "it does not record where they are"
            raise UserError(f"--out {out}: the index cannot find its documents: {cause}. Name them with --data.")
    if not isinstance(data, str | os.PathLike):
        return Reading(Source(data), options, options, is_same_place="relative" not in stored)

    path = Path(os.path.abspath(data))
    is_same_place = is_at(stored, data)
    if is_update and (is_same_place or path in remembered):
        options = {name: given or stored.get(name, given) for name, given in options.items()}
    if is_update and not is_same_place and "relative" in stored:
        log.warning("Reading %s. The index was last built from another path.", path)
    else:
        log.info("Reading %s", path)
    source = Source(data, follow_links=options["follow_links"])
    return Reading(
        source, options, located(data, out) | options, is_same_place, not (is_given_by_user or is_same_place)
    )
