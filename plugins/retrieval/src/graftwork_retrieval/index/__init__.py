"""An index on disk: embeddings, documents, and perhaps BM25 and FAISS. Nothing in it is a pickle.

No file is ever changed. An update writes the next generation under new names, and then replaces the manifest.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

from graftwork import hash_path

FORMAT_VERSION = 3
MANIFEST = "index.json"
VECTORS = "vectors.f32"
"""Little-endian float32, [documents, dimensions]."""
DOCUMENTS = "documents.jsonl"
"""A passage on each line. From format 3, `fields` may be the number of an earlier row that holds the same fields."""
OFFSETS = "offsets.i64"
"""Where each line of the documents starts."""
FIELDS = "fields.i64"
"""[3, entries]: the sorted hash of each field with its value, and the first and last of the rows that have it.

Format 2 has [2, entries], with one row for each entry. Format 1 has no such file.
"""
BM25 = "bm25"
FAISS = "faiss.index"
QUERY_ENCODER = "query-encoder.safetensors"
"""From format 2, and only of some models. Later generations use it too, as long as the model stays the same."""
OF_A_GENERATION = (VECTORS, DOCUMENTS, OFFSETS, FIELDS, BM25, FAISS, QUERY_ENCODER)

_SAMPLES = 8
_SAMPLE_BYTES = 32_768
SMALL_FILE = _SAMPLES * _SAMPLE_BYTES


def named(file: str, generation: int) -> str:
    """`vectors.f32`, and after three updates `3.vectors.f32`."""
    return f"{generation}.{file}" if generation else file


def quick_checksum(path: Path) -> str:
    """Covers all of a small file. Of a large one, it covers the size and evenly spaced samples, with both ends."""
    size = path.stat().st_size
    if size <= SMALL_FILE:
        return hash_path(path)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
