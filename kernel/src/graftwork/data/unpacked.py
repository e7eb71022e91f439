"""Where the cache is, and the files in it that hold a table cell's bytes."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

import platformdirs

from graftwork.run import files


def cache_root() -> Path:
    """The cache folder, for files that can be recreated. A plugin should use its own subfolder."""
    return Path(os.environ.get("GRAFTWORK_CACHE") or platformdirs.user_cache_dir("graftwork"))


def keep_bytes(content: bytes, suffix: str) -> Path:
    name = hashlib.sha256(content).hexdigest()
    path = cache_root().absolute() / "unpacked" / name[:2] / (name + re.sub(r"[^\w.]", "", suffix)[:16])
    if not path.is_file() or files.hash_path(path) != name:
        with files.atomic(path) as partial:
            partial.write_bytes(content)
    os.utime(path)  # used just now
    return path
