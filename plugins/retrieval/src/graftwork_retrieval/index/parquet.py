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
    """`fields` is written as JSON text, because a field's type may differ between documents."""
    width = generation.manifest["dimensions"]
    texts = [(name, pa.string()) for name in ("id", "text", "title", "source", "fields")]
    schema = pa.schema([*texts, ("embedding", pa.list_(pa.float32(), width))])
    starts = range(0, len(generation), _ROWS_AT_ONCE)
    with pq.ParquetWriter(path, schema) as writer:
        for start in track(starts, "Writing", len(starts)):
            embeddings = np.array(generation.embeddings[start : start + _ROWS_AT_ONCE])
            documents = list(generation.documents(range(start, start + len(embeddings))))
            columns = [[document[name] for document in documents] for name in ("id", "text", "title")]
            columns.append([str(document["fields"].get("source", "")) for document in documents])
            columns.append([json.dumps(document["fields"], ensure_ascii=False) for document in documents])
            column = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), width)
            writer.write_table(pa.table([*columns, column], schema=schema))
