"""DIR/sweep.json, which identifies the sweep and holds what the trials' own runs do not record."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

from graftwork import OutputFolder, UserError
from graftwork_sweep.plan import Point

log = logging.getLogger("graftwork")

FORMAT_VERSION = 1
FILE = "sweep.json"


@dataclass
class Trial:
    point: Point
    error: str | None = None
    """Why its latest attempt failed."""
    turns: int = 0
    """How often `train.minutes` has paused it."""


class Ledger:
    """The contents of sweep.json. Use it only while `output` is locked."""

    def __init__(self, output: OutputFolder, identity: dict[str, Any]) -> None:
        self.folder, self._output, self._identity = output.path, output, identity
        self.trials: dict[str, Trial] = {}
        if (self.folder / FILE).exists():
            self._read()
        elif any(self.folder.glob("*/run.json")):
            raise UserError(f"--out {self.folder}: it holds trials, but no {FILE}. Restore that, or name a new folder.")

    def add(self, points: dict[str, Point]) -> None:
        """Record the trials that are new."""
        for name, point in points.items():
            if name not in self.trials and (self.folder / name / "run.json").exists():
                raise UserError(f"{self.folder / name}: this run has a trial's name, but is not the sweep's. Move it.")
            self.trials.setdefault(name, Trial(point))
        self.save()

    def save(self) -> None:
        self._output.write(FILE, (json.dumps(self._as_json(), indent=2) + "\n").encode())

    def keep_messages(self, name: str, messages: str | None) -> None:
        """Write the log of a trial that failed, or with `None` delete it."""
        try:
            if messages is None:
                self._output.remove([f"{name}.log"])
            else:
                self._output.write(f"{name}.log", messages.encode(errors="replace"))
        except UserError as error:  # the messages were shown too, so the sweep goes on
            log.warning("The trial's log was not updated. %s", error)

    def _as_json(self) -> dict[str, Any]:
        trials = {name: asdict(trial) for name, trial in self.trials.items()}
        return {"format_version": FORMAT_VERSION, "sweep": self._identity, "trials": trials}

    def _read(self) -> None:
        file = self.folder / FILE
        try:
            content = file.read_bytes()
            stored = json.loads(content)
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
        # An earlier release recorded no hashes. Its file may be rewritten if that would lose nothing.
        if FILE not in self._output.names and stored == self._as_json():
            self._output.adopt({FILE: hashlib.sha256(content).hexdigest()})
        if not self._output.owns(FILE):
            raise UserError(f"{file}: it was edited, so it is not overwritten. Undo the edit, or name a new --out.")
