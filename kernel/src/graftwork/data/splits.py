"""The names of splits, and data that is spread over several files."""

from __future__ import annotations

from pathlib import Path

from graftwork.registry import get_registry

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.strip().lower())


def find_shards(path: Path) -> dict[Path, str | None]:
    """The files of the one table that a folder or a pattern stands for, each with its split. Otherwise empty."""
    return get_registry().hook.graftwork_shards(path=path) or {}
