"""What a Hugging Face dataset says about its own columns."""

from __future__ import annotations

import json
from collections.abc import Mapping

from graftwork import Records, Source
from graftwork_tabular.layout import column_name

NO_LABEL = "-1"
"""What a `ClassLabel` holds in rows whose answer is kept secret."""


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

    first = next(iter(records)).place.rpartition(":")[0]  # a file that the source has read, and so has not skipped
    try:
        with open(first, "rb") as file:
            schema = pyarrow.parquet.read_schema(file) if format == "Parquet" else pyarrow.ipc.open_stream(file).schema
        return _class_labels(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (pyarrow.ArrowException, KeyError, TypeError, ValueError):  # another program wrote it
        return set()


def _class_labels(features: Mapping[str, object]) -> set[str]:
    kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
    return {column_name(name) for name, kind in kinds.items() if kind == "ClassLabel"}
