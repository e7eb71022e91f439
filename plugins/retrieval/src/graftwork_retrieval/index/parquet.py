"""An index as one Parquet file, for loading into a vector database."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graftwork import track
from graftwork_retrieval.index.stored import Generation

_ROWS_AT_ONCE = 16_384


def write_parquet(generation: Generation, path: Path) -> None:
    """`fields` is JSON text, because a field may have another type in each document."""
    width = generation.manifest["dimensions"]
    texts = [(name, pa.string()) for name in ("id", "text", "title", "source", "fields")]
    schema = pa.schema([*texts, ("embedding", pa.list_(pa.float32(), width))])
    starts = range(0, len(generation), _ROWS_AT_ONCE)
    with pq.ParquetWriter(path, schema) as writer:
        for start in track(starts, "Writing", len(starts)):
            vectors = np.array(generation.vectors[start : start + _ROWS_AT_ONCE])
            documents = list(generation.documents(range(start, start + len(vectors))))
            fields = [document.get("fields", {}) for document in documents]
            columns = [[document.get(name, "") for document in documents] for name in ("id", "text", "title")]
            columns.append([str(own.get("source", "")) for own in fields])
            columns.append([json.dumps(own, ensure_ascii=False) for own in fields])
            embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
            writer.write_table(pa.table([*columns, embeddings], schema=schema))
