"""Writing metrics.jsonl."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from graftwork.run.files import writing


class MetricsLog:
    """Starts at the checkpoint's `length`: later lines belong to steps that will be taken again."""

    def __init__(self, run: Path, length: int) -> None:
        self.path = run / "metrics.jsonl"
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(min(length, file.tell()))

    def append(self, step: int, split: str, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "split": split, **finite}) + "\n")

    def sync(self) -> int:
        """Make the lines durable, and return their length in bytes."""
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()
