"""Assembles the page, a single self-contained file. Every run ends by writing one, so nothing heavy is imported."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from graftwork import UserError
from graftwork_report.chart import Chart, Line
from graftwork_report.media import read_evaluations, read_gallery
from graftwork_report.privacy import Folder
from graftwork_report.rendering import templates
from graftwork_report.saving import save
from graftwork_report.summary import Summary, distinct_names

log = logging.getLogger("graftwork")

OWN_REPORT = "report.html"
MEDIA_BYTES = 6_000_000
MAX_CHARTS = 48
_POINTS = 400
_PER_PARAMETER = "grad_norm/"
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "skipped": "steps skipped"}
_SPLITS = {"val": "validation", "train": "training"}


def default_page(folder: Path) -> Path:
    page = folder / OWN_REPORT
    if page.is_symlink():  # the user did not name this path, so a link must not redirect the write
        raise UserError(f"{page}: this is a link, so it is not overwritten. Remove it, or name another --out.")
    return page


def write_own_report(run: Path) -> None:
    try:
        write_report([run], default_page(run))
        log.info("Report: %s", run / OWN_REPORT)
    except UserError as error:
        log.warning("No report was written. %s", error)


def write_report(paths: Sequence[Path], out: Path, follow_links: bool = False) -> None:
    points = max(50, round(_POINTS / math.sqrt(len(paths))))
    named = zip(paths, distinct_names(paths), strict=True)
    runs = [Summary(Folder(path, follow_links), name, points) for path, name in named]
    page = _one_run(runs[0]) if len(runs) == 1 else _several_runs(sorted(runs, key=_rank))
    save(page, out)


def _one_run(run: Summary) -> str:
    metrics, charts = _metrics([run]), []
    for name in metrics[:MAX_CHARTS]:
        lines = [
            Line(_SPLITS[split], run.curves[split, name], pen)
            for pen, split in enumerate(("train", "val"))
            if (split, name) in run.curves
        ]
        best = run.best_step if ("val", name) in run.curves else None
        title = _TITLES.get(name, name)
        charts.append(Chart(title, lines, run.latest["step"], alone=True, best_step=best, linear=name == "lr"))
    # A chart of a single point is shown only if the run has no other charts.
    charts = [c for c in charts if c.notes or sum(len(line.curve.buckets) for line in c.lines) > 1] or charts
    parameter_norms = [
        (max(bucket.high for bucket in curve.buckets), curve.last, name.removeprefix(_PER_PARAMETER))
        for (_, name), curve in run.curves.items()
        if name.startswith(_PER_PARAMETER) and curve.buckets
    ]
    template = templates().get_template("one_run.html")
    return template.render(
        title=run.name,
        run=run,
        settings=run.settings,
        charts=charts,
        metrics_left_out=len(metrics[MAX_CHARTS:]),
        gallery=read_gallery(run.files, run.best_step, MEDIA_BYTES),
        evaluations=read_evaluations(run.files, MEDIA_BYTES),
        parameter_norms=sorted(parameter_norms, reverse=True),
    )


def _several_runs(runs: list[Summary]) -> str:
    metrics, charts = _metrics(runs), []
    last_step = max(run.latest.get("step", 0) for run in runs)
    for name in metrics[:MAX_CHARTS]:
        for split, split_in_words in _SPLITS.items():
            lines = [
                Line(run.name, run.curves[split, name], pen)
                for pen, run in enumerate(runs)
                if (split, name) in run.curves
            ]
            if lines:
                title = _TITLES.get(name, f"{split_in_words} {name}")
                charts.append(Chart(title, lines, last_step, alone=False, linear=name == "lr"))
    monitors = list(dict.fromkeys(run.monitor for run in runs))
    results = dict.fromkeys(name for run in runs for name in run.results)
    galleries = [read_gallery(run.files, run.best_step, MEDIA_BYTES // len(runs)) for run in runs]
    template = templates().get_template("several_runs.html")
    return template.render(
        title=f"{len(runs)} runs",
        runs=runs,
        monitors=monitors,
        other_results=[name for name in results if name not in monitors],
        differing_settings=_differing([run.settings for run in runs]),
        differing_versions=_differing([run.versions for run in runs]),
        charts=charts,
        metrics_left_out=len(metrics[MAX_CHARTS:]),
        galleries={pen: gallery for pen, gallery in enumerate(galleries) if gallery},
    )


def _rank(run: Summary) -> tuple[str, str, float]:
    """Best first, among runs that can be compared."""
    if run.best_value is None:
        return run.task, run.monitor, math.inf
    return run.task, run.monitor, -run.best_value if run.higher_is_better else run.best_value


def _metrics(runs: Sequence[Summary]) -> list[str]:
    """The monitored metric and the loss, then the rest in the order of the log."""
    names = dict.fromkeys(name for run in runs for split, name in run.curves if split in _SPLITS)
    first = [name for name in (*(run.monitor for run in runs), "loss") if name in names]
    return [name for name in dict.fromkeys([*first, *names]) if not name.startswith(_PER_PARAMETER)]


def _differing(mappings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({mapping.get(key) for mapping in mappings}) > 1]
