"""Migrations for runs from earlier releases. They are applied when a run is opened, and change no file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from graftwork.run.files import hash_json


def current_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    train = manifest["settings"].get("train", {})
    if manifest["format_version"] == 1:
        train.setdefault("frozen", "fp32")
    train.setdefault("follow_links", True)  # before this setting, all runs did
    if train.get("zero_stage") == 3:  # it was accepted where DeepSpeed was not used
        train["zero_stage"] = 2
    return manifest


def current_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that a state.json of format 1 lacks."""
    return {
        "thawed": [],
        "saved_too": [],
        "frozen": [],
        "own": {},
        "best_at_pause": None,
        "evaluated_at_pause": False,
    } | state


def is_base_of_format_1(
    folder: Path, hashes: Mapping[str, str], recorded: str, created: str, is_note: Callable[[str], Any]
) -> bool:
    """Format 1 has one hash over all files of a base model.

    It is tried without notes that may have been added since.
    """
    began = datetime.fromisoformat(created).timestamp()
    later = [name for name in hashes if (folder / name).stat().st_mtime > began + 1]
    left_out = [[], later, list(filter(is_note, later)), *([name] for name in later)]
    return any(recorded == hash_json({name: hashes[name] for name in hashes if name not in out}) for out in left_out)
