"""An index on disk: vectors, documents, and perhaps BM25 and FAISS. Nothing in it is a pickle."""

from __future__ import annotations

import hashlib
from pathlib import Path

FORMAT_VERSION = 1
MANIFEST = "index.json"
VECTORS = "vectors.f32"
"""Little-endian float32, [documents, dimensions]."""
DOCUMENTS = "documents.jsonl"
OFFSETS = "offsets.i64"
"""Where each line of the documents starts."""
BM25 = "bm25"
FAISS = "faiss.index"


def checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != MANIFEST and not path.name.startswith("."):
            with path.open("rb") as file:
                sums[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums
