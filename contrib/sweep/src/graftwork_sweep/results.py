"""Reads each trial's outcome from its run, and ranks the trials."""

from __future__ import annotations

import collections
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork import RunFolder, UserError
from graftwork_sweep.ledger import Trial
from graftwork_sweep.plan import Point, spelt_out

log = logging.getLogger("graftwork")


@dataclass
class Result:
    run: Path
    settings: Point
    status: str = "waiting"
    """waiting, finished, paused or failed."""
    error: str | None = None
    monitor: str | None = None
    higher_is_better: bool = False
    value: float | None = None
    step: int | None = None
    fingerprint: str | None = None

    @property
    def cost(self) -> float:
        if self.value is None or self.status == "failed":
            return math.inf
        return -self.value if self.higher_is_better else self.value


def read_result(run: Path, trial: Trial, settings: Point) -> Result:
    result, folder = Result(run, settings, error=trial.error), RunFolder(run)
    if (run / "run.json").exists():
        try:
            manifest = folder.manifest()
            result.fingerprint = manifest["data"]["fingerprint"]
            if manifest["status"] == "finished":  # perhaps because the user resumed it by hand
                result.status, result.error = "finished", None
            elif trial.turns:
                result.status = "paused"
            if best := folder.best():
                result.monitor = manifest["monitor"]["name"]
                result.higher_is_better = manifest["monitor"]["mode"] == "max"
                result.step, result.value = best
            else:
                for row in folder.metrics():
                    if row["split"] == "train":
                        result.monitor, result.step, result.value = "training loss", row["step"], row["loss"]
        except UserError as error:
            result.error = str(error)
    if result.error:
        result.status = "failed"
    return result


def rank(results: Sequence[Result]) -> list[tuple[int | None, Result]]:
    """Best first. A trial gets no rank if it failed, or monitors a different metric from most others."""
    measured = [result for result in results if math.isfinite(result.cost)]
    metrics = collections.Counter(result.monitor for result in measured)
    usual = max(metrics, key=metrics.__getitem__, default=None)
    ranked = sorted((result for result in measured if result.monitor == usual), key=lambda result: result.cost)
    if len(metrics) > 1:
        log.warning("The trials are measured by different metrics. Only those with %s are ranked.", usual)
    if len({result.fingerprint for result in ranked}) > 1:
        log.warning("The trials did not all read the same data, so their metrics may not be comparable.")
    return [*enumerate(ranked, start=1), *((None, result) for result in results if result not in ranked)]


def as_json(ranking: Sequence[tuple[int | None, Result]]) -> list[dict[str, Any]]:
    shown = ("settings", "status", "monitor", "value", "step", "error")
    return [
        {"rank": place, "name": result.run.name, "run": str(result.run), **{key: getattr(result, key) for key in shown}}
        for place, result in ranking
    ]


def as_table(ranking: Sequence[tuple[int | None, Result]]) -> str:
    results = [result for _, result in ranking]
    monitor = results[0].monitor or "metric"
    named_by_settings = all(r.run.name == spelt_out(r.settings) for r in results)
    keys = [] if named_by_settings else list(dict.fromkeys(key for result in results for key in result.settings))
    rows = [["rank", monitor, "step", "status", *keys, "trial"]]
    for place, result in ranking:
        cells = [str(place), f"{result.value:#.5g}", str(result.step)] if place else ["-"] * 3
        rows.append([*cells, result.status, *(_cell(result.settings.get(key, "-")) for key in keys), result.run.name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(text: str) -> str:
    return text if text.isprintable() else repr(text)
