"""What the page shows of one run, read in one pass."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graftwork import RunFolder, UserError
from graftwork_report.curves import Curve
from graftwork_report.privacy import Folder, shareable, shareable_settings

_BOOKKEEPING = ("step", "split", "examples", "seconds")
_LINES_AT_ONCE = 512

Row = dict[str, Any]


class Summary:
    def __init__(self, files: Folder, name: str, points: int) -> None:
        self.files, self.name, self._points = files, name, points
        path = files.path
        for file in (path / "run.json", path / "metrics.jsonl"):
            if files.leads_outside(file):
                raise UserError(f"{file}: this link leads out of the run. To read it, run `report --follow-links`.")
        folder = RunFolder(path)
        self.manifest = manifest = folder.manifest()
        self.task: str = manifest["settings"]["task"]["name"]
        self.status: str = manifest["status"]
        self.examples: dict[str, int] = (manifest["data"] or {}).get("examples", {})
        """How many there are in each split."""
        self.versions = {name: str(version) for name, version in shareable(manifest.get("versions") or {}).items()}
        monitor = manifest.get("monitor") or {}
        self.monitor: str = monitor.get("name", "loss")
        self.higher_is_better = monitor.get("mode") == "max"
        # Read the checkpoints before the metrics, because a run in progress logs an evaluation before it saves it.
        self.checkpoints = folder.checkpoints()
        is_readable = all(files.may_read(checkpoint / "state.json") for checkpoint in self.checkpoints.values())
        best = folder.best() if is_readable else None
        self.best_step: int | None = best[0] if best else None
        self.best_value: float | None = best[1] if best else None
        self.curves: dict[tuple[str, str], Curve] = {}
        """By split and name."""
        self.latest: Row = {}
        self._evaluation: Row = {}
        lines = folder.metrics()
        try:
            while rows := list(itertools.islice(lines, _LINES_AT_ONCE)):
                self._take(rows)
        except (KeyError, TypeError, OSError) as error:
            raise UserError(
                f"{path / 'metrics.jsonl'}: this is not a run's readable metrics file. Restore it from a copy."
            ) from error
        self.steps: int = max([self.latest.get("step", 0), *self.checkpoints])
        self.seconds: float = self.latest.get("seconds") or 0

    @property
    def results(self) -> Row:
        """The evaluation of the best checkpoint, or else the latest; the monitored metric first."""
        names = sorted(self._evaluation, key=lambda name: name != self.monitor)
        return {name: self._evaluation[name] for name in names if name not in _BOOKKEEPING}

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """The settings as they would be typed on the command line, without folders and secrets."""
        base, data = shareable(self.manifest["base"] or {}), shareable(self.manifest["data"] or {})
        flat = {"--data": data.get("path"), "--val": data.get("val"), "--base": base.get("given")}
        flat["further --data"] = ", ".join(data.get("others") or ())
        flat["base revision"] = (base.get("revision") or base.get("sha256") or "")[:12]
        flat["data fingerprint"] = (data.get("fingerprint") or "")[:12]
        settings = {key: str(value) for key, value in flat.items() if value} | flat_settings(self.manifest["settings"])
        for name, asked in self.manifest["settings"]["task"].items():
            if isinstance(asked, dict) and None in asked.values():
                fitted = shareable_settings({name: self._as_fitted(name, asked)})
                settings[f"task.{name}"] = json.dumps(fitted[name], ensure_ascii=False)
        return settings

    def _as_fitted(self, name: str, asked: dict[str, Any]) -> dict[str, Any]:
        """Fill a setting's null entries from the asset of the same name, where a task may store the values it chose."""
        file = self.files.path / f"assets/{name}.json"
        if not name.isidentifier() or not self.files.may_read(file):
            return asked
        with suppress(OSError, ValueError):  # read directly, since `Assets` would import torch
            if isinstance(fitted := json.loads(file.read_bytes()), dict):
                return {key: fitted.get(key) if value is None else value for key, value in asked.items()}
        return asked

    def _take(self, rows: list[Row]) -> None:
        self.latest = rows[-1]
        # Consecutive lines nearly always have the same keys, so it is faster to split them into columns together.
        for (split, *names), alike in itertools.groupby(rows, lambda row: (row["split"], *row)):
            group = list(alike)
            steps = [operator.index(row["step"]) for row in group]
            for name in names:
                if name not in _BOOKKEEPING:
                    if (split, name) not in self.curves:
                        self.curves[split, name] = Curve(self._points)
                    self.curves[split, name].extend(steps, [row[name] for row in group])
            if split == "val":
                for row in group:
                    if self.best_step is None or row["step"] <= self.best_step:
                        self._evaluation = row


def flat_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    flat = {}
    for group, values in shareable_settings(settings).items():
        for key, value in (values or {"name": "none"}).items():
            name = group if key == "name" else f"{group}.{key}"
            flat[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flat


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents as it takes to tell it from the others."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]

    def shortest(own: tuple[str, ...]) -> tuple[str, ...]:
        for length in range(1, len(own)):
            if sum(other[-length:] == own[-length:] for other in parts) == 1:
                return own[-length:]
        return own[1:]  # without the root

    return [str(Path(*shortest(own))) for own in parts]
