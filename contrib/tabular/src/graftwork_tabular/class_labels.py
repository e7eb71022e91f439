"""What a Hugging Face data set says of its own columns."""

from __future__ import annotations

import glob
import json
from pathlib import Path

from graftwork_tabular.layout import column_name

NO_LABEL = "-1"
"""What a `ClassLabel` holds in rows whose answer is kept secret."""


def class_label_columns(path: Path, format: str) -> set[str]:
    """The columns whose numbers stand for classes, however many there are. `path` is a file, a folder or a glob."""
    if format not in ("Parquet", "Arrow"):
        return set()
    import pyarrow.ipc
    import pyarrow.parquet

    suffix = f".{format.lower()}"
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    files = glob.glob(f"{pattern}/**/*" if path.is_dir() else pattern, recursive=True)
    first = min((file for file in files if file.endswith(suffix) and Path(file).is_file()), default=None)
    if first is None:
        return set()
    try:
        with open(first, "rb") as file:
            schema = pyarrow.parquet.read_schema(file) if format == "Parquet" else pyarrow.ipc.open_stream(file).schema
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column_name(name) for name in features if _is_class_label(features[name])}
    except (pyarrow.ArrowException, KeyError, TypeError, ValueError):  # another program wrote it
        return set()


def _is_class_label(feature: object) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
