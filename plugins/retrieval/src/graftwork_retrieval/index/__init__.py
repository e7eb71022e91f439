"""An index on disk: vectors, documents, and perhaps BM25 and FAISS. Nothing in it is a pickle.

No file is ever changed. An update writes the next generation under new names, and then replaces the manifest.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container
from pathlib import Path

FORMAT_VERSION = 2
MANIFEST = "index.json"
VECTORS = "vectors.f32"
"""Little-endian float32, [documents, dimensions]."""
DOCUMENTS = "documents.jsonl"
OFFSETS = "offsets.i64"
"""Where each line of the documents starts."""
FIELDS = "fields.i64"
"""[2, entries]: the sorted hashes of each field with its value, and the rows that have them. From format 2."""
BM25 = "bm25"
FAISS = "faiss.index"
OF_A_GENERATION = (VECTORS, DOCUMENTS, OFFSETS, FIELDS, BM25, FAISS)
QUERY_ENCODER = "query-encoder.safetensors"
"""The same for all generations. From format 2, and only of some models."""


def named(file: str, generation: int) -> str:
    """`vectors.f32`, and after three updates `3.vectors.f32`."""
    return f"{generation}.{file}" if generation else file


def checksums(folder: Path, only: Container[str] | None = None) -> dict[str, str]:
    sums = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and (name != MANIFEST and not path.name.startswith(".") if only is None else name in only):
            with path.open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums
