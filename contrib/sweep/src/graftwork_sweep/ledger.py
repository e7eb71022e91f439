"""DIR/sweep.json: which sweep this is, and what the runs themselves do not say about each trial."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from graftwork import UserError, atomic
from graftwork_sweep.plan import Point

FORMAT_VERSION = 1
_FILE = "sweep.json"


@dataclass
class Trial:
    point: Point
    error: str | None = None
    """Why its latest turn failed."""
    turns: int = 0
    """How often `train.minutes` has paused it."""


class Ledger:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, self._identity = folder, identity
        self.trials: dict[str, Trial] = {}
        if (folder / _FILE).exists():
            self._read()

    def save(self) -> None:
        trials = {name: asdict(trial) for name, trial in self.trials.items()}
        with atomic(self.folder / _FILE) as partial:
            stored = {"format_version": FORMAT_VERSION, "sweep": self._identity, "trials": trials}
            partial.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")

    def _read(self) -> None:
        file = self.folder / _FILE
        try:
            stored = json.loads(file.read_text(encoding="utf-8-sig"))
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{file}: a later release wrote this. Upgrade graftwork-sweep.")
            before = stored["sweep"]
            if changed := [key for key in before | self._identity if before.get(key) != self._identity.get(key)]:
                raise UserError(
                    f"--out {self.folder}: it holds another sweep, which differs in {', '.join(changed)}. "
                    "Repeat that command to continue it, or name a new folder."
                )
            self.trials = {name: Trial(**trial) for name, trial in stored["trials"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file}: this is damaged. Restore it from a copy, or name a new --out.") from error


@contextmanager
def open_ledger(folder: Path, identity: dict[str, Any]) -> Iterator[Ledger]:
    """As the one sweep that works in `folder`."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        if os.path.isfile(folder):
            raise UserError(f"--out {folder}: this is a file. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _FILE).exists() and any(not name.startswith(".") for name in os.listdir(folder)):
            raise UserError(f"--out {folder}: the folder is not empty, and holds no sweep. Name a new one.")
        lock.acquire(timeout=0.5)
    except filelock.Timeout:
        raise UserError(f"--out {folder}: another sweep is working there. Wait for it, or stop it first.") from None
    except OSError as error:
        raise UserError(f"--out {folder}: cannot write ({error.strerror}). Name another folder.") from error
    try:
        yield Ledger(folder, identity)
    finally:
        lock.release()
