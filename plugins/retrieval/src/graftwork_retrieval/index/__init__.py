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
"""One passage per line. Since format 3, `fields` may be the number of an earlier row that has the same fields."""
OFFSETS = "offsets.i64"
"""The byte offset of each line of the documents."""
FIELDS = "fields.i64"
"""[3, entries]: the sorted hashes of (field, value), and the first and last row of a range that has that value.

Format 2 has [2, entries], with a single row for each entry. Format 1 has no such file.
"""
BM25 = "bm25"
FAISS = "faiss.index"
QUERY_ENCODER = "query-encoder.safetensors"
"""Stored since format 2, and only for some models. Later generations reuse it while the model stays the same."""
GENERATION_FILES = (VECTORS, DOCUMENTS, OFFSETS, FIELDS, BM25, FAISS, QUERY_ENCODER)

_SAMPLES = 8
_SAMPLE_BYTES = 32_768
SMALL_FILE = _SAMPLES * _SAMPLE_BYTES


def named(file: str, generation: int) -> str:
    """A file's name in a generation: `vectors.f32` at first, and `3.vectors.f32` after three updates."""
    return f"{generation}.{file}" if generation else file


def quick_checksum(path: Path) -> str:
    """Hash all of a small file. For a large one, hash its size and evenly spaced samples, including both ends."""
    size = path.stat().st_size
    if size <= SMALL_FILE:
        return hash_path(path)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
