"""What an export format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from graftwork.settings.schema import Settings


class Exporter(ABC):
    """One export format. The result is moved into place only after `verify` has returned.

    Its methods get the loaded `graftwork.Run`.
    """

    Options: ClassVar[type[Settings]] = Settings
    """The options that the format accepts as KEY=VALUE."""
    options: Any
    """The validated options, set before `write` is called."""
    out: Path
    """Where the result will end up, for files that are named after it. Set before `write`."""
    tolerance: float = 1e-3
    """The largest result of `verify` that is accepted."""

    @abstractmethod
    def write(self, run: Any, path: Path) -> None:
        """Create `path`, a file or a folder."""

    @abstractmethod
    def verify(self, run: Any, path: Path) -> float:
        """Reload `path` with the target library alone; return the largest difference from `run.model`."""
