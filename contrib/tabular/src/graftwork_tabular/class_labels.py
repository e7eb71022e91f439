"""Reads which columns a Hugging Face dataset declares to be a `ClassLabel`."""

from __future__ import annotations

import json
from collections.abc import Mapping

from graftwork import Record, Records, Source

NO_LABEL = "-1"
"""The value of a `ClassLabel` in rows whose answer is withheld, as in many test splits."""


def class_label_columns(source: Source, records: Records) -> set[str]:
    """The columns whose numbers stand for classes, however many there are."""
    if source.data is not None:
        first_split = next(iter(source.data.values())) if isinstance(source.data, Mapping) else source.data
        is_dataset = hasattr(first_split, "column_names") and hasattr(first_split, "features")
        return _class_labels(first_split.features.to_dict()) if is_dataset else set()
    format = records.format
    if format not in ("Parquet", "Arrow"):
        return set()
    import pyarrow.ipc
    import pyarrow.parquet

    first = next(iter(records)).place.rpartition(":")[0]  # from a row, because the source may have skipped some files
    try:
        with open(first, "rb") as file:
            schema = pyarrow.parquet.read_schema(file) if format == "Parquet" else pyarrow.ipc.open_stream(file).schema
        return _class_labels(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (pyarrow.ArrowException, KeyError, TypeError, ValueError):  # another program wrote it
        return set()


def _class_labels(features: Mapping[str, object]) -> set[str]:
    kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
    return {Record.normalise(name) for name, kind in kinds.items() if kind == "ClassLabel"}
