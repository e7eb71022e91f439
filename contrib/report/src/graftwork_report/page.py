"""The page: one file that loads nothing. Every run ends by writing one, so only the standard library is used."""

from __future__ import annotations

import base64
import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from graftwork import UserError, atomic
from graftwork_report.chart import Line, chart, swatch
from graftwork_report.markup import Content, Markup, number, table, tag
from graftwork_report.media import gallery
from graftwork_report.summary import Summary, distinct_names

log = logging.getLogger("graftwork")

OWN_REPORT = "report.html"
MEDIA_BYTES = 6_000_000
MOST_CHARTS = 48
_POINTS = 400
_PER_PARAMETER = "grad_norm/"
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "skipped": "steps skipped"}
_SPLITS = {"val": "validation", "train": "training"}


def write_own_report(run: Path) -> None:
    try:
        write_report([run], run / OWN_REPORT)
        log.info("Report: %s", run / OWN_REPORT)
    except UserError as error:
        log.warning("No report was written. %s", error)


def write_report(paths: Sequence[Path], out: Path) -> None:
    points = max(50, round(_POINTS / math.sqrt(len(paths))))
    runs = [Summary(path, name, points) for path, name in zip(paths, distinct_names(paths), strict=True)]
    if len(runs) == 1:
        page = _document(runs[0].name, _one_run(runs[0]))
    else:
        page = _document(f"{len(runs)} runs", _several_runs(_ranked(runs)))
    with atomic(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace", newline="\n")  # a file's name may be no Unicode


def _document(title: str, body: Content) -> str:
    style, script = (Path(__file__).with_name(f"page.{kind}").read_text(encoding="utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    )
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · graftwork"),
        tag("style", Markup(style)),
    ]
    content = tag("body", tag("h1", title), body, tag("script", Markup(script)))
    return f"<!doctype html>\n{tag('html', tag('head', head), content, lang='en')}\n"


def _one_run(run: Summary) -> Iterator[Content]:
    settings, examples = run.settings, (run.manifest["data"] or {}).get("examples", {})
    about = [run.task, f"from {settings['--base']}" if "--base" in settings else None]
    about.append(f"with {settings['adapter']}" if settings.get("adapter", "none") != "none" else None)
    counts = ", ".join(f"{count:,} {split}" for split, count in examples.items())
    yield tag("p", " ".join(filter(None, about)), f" · examples: {counts}" if counts else None)

    facts = {"status": str(run.manifest["status"]), "steps": _steps(run)}
    if run.best_step is not None:
        facts |= {f"best {run.monitor}": number(run.best_value), "best checkpoint": f"step {run.best_step:,}"}
    if seconds := run.latest.get("seconds"):
        facts |= {"training time": _duration(seconds), "examples/s": number(run.latest.get("examples", 0) / seconds)}
    yield tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items()), class_="facts")

    charts = []
    for name in _figures([run])[:MOST_CHARTS]:
        splits = [(pen, split) for pen, split in enumerate(("train", "val")) if (split, name) in run.curves]
        lines = [Line(_SPLITS[split], run.curves[split, name], pen) for pen, split in splits]
        best = run.best_step if ("val", name) in run.curves else None
        charts.append(chart(_TITLES.get(name, name), lines, run.latest["step"], alone=True, best_step=best))
    yield _curves(charts, len(_figures([run])) - len(charts))
    if media := gallery(run.path, run.best_step, MEDIA_BYTES):
        yield tag("h2", "Pictures and audio"), media
    if run.results:
        yield tag("h2", "Latest evaluation" if run.best_step is None else f"Best checkpoint: step {run.best_step:,}")
        yield _pairs({name: number(value) for name, value in run.results.items()})
    if run.checkpoints:
        yield tag("p", f"Checkpoints on disk, by step: {' · '.join(f'{step:,}' for step in run.checkpoints)}")
    yield _parameter_norms(run)
    yield tag("h2", "Settings"), _pairs(settings)
    yield tag("h2", "Versions"), _pairs(_versions(run))


def _several_runs(runs: list[Summary]) -> Iterator[Content]:
    settings, versions = [run.settings for run in runs], [_versions(run) for run in runs]
    differing = _differing(settings)
    monitors = list(dict.fromkeys(run.monitor for run in runs))
    others = [name for name in dict.fromkeys(name for run in runs for name in run.results) if name not in monitors]
    rows = [
        [
            tag("span", swatch(pen), run.name, class_="run", data_pen=pen),
            *(tag("b", number(run.results.get(name))) for name in monitors),
            *(own.get(key, "–") for key in differing),
            str(run.manifest["status"]),
            _steps(run),
            "–" if run.best_step is None else f"{run.best_step:,}",
            _duration(run.latest.get("seconds") or 0),
            *(number(run.results.get(name)) for name in others),
        ]
        for pen, (run, own) in enumerate(zip(runs, settings, strict=True))
    ]
    yield tag("p", "Validation figures at each run's best checkpoint, and the settings that differ.")
    yield table(["run", *monitors, *differing, "status", "steps", "best step", "time", *others], rows)

    charts, last_step = [], max(run.latest.get("step", 0) for run in runs)
    for name in _figures(runs)[:MOST_CHARTS]:
        for split, spelt in _SPLITS.items():
            lines = [
                Line(r.name, r.curves[split, name], pen) for pen, r in enumerate(runs) if (split, name) in r.curves
            ]
            if lines:
                charts.append(chart(_TITLES.get(name, f"{spelt} {name}"), lines, last_step, alone=False))
    yield _curves(charts, len(_figures(runs)[MOST_CHARTS:]))

    galleries = [(pen, run, gallery(run.path, run.best_step, MEDIA_BYTES // len(runs))) for pen, run in enumerate(runs)]
    if shown := [(tag("h3", swatch(pen), run.name), media) for pen, run, media in galleries if media]:
        yield tag("h2", "Pictures and audio"), shown
    yield tag("h2", "Settings in common"), _pairs({k: v for k, v in settings[0].items() if k not in differing})
    unequal = _differing(versions)
    yield tag("h2", "Versions"), _pairs({name: v for name, v in versions[0].items() if name not in unequal})
    if unequal:
        own_versions = zip(runs, versions, strict=True)
        yield table(["run", *unequal], ([run.name, *(own.get(k, "–") for k in unequal)] for run, own in own_versions))


def _ranked(runs: list[Summary]) -> list[Summary]:
    """Best first, among runs that can be compared."""

    def place(run: Summary) -> tuple[str, str, float]:
        value = math.inf if run.best_value is None else -run.best_value if run.higher_is_better else run.best_value
        return run.task, run.monitor, value

    return sorted(runs, key=place)


def _figures(runs: Sequence[Summary]) -> list[str]:
    """The monitored figure and the loss, then the rest in the order of the log."""
    names = dict.fromkeys(name for run in runs for split, name in run.curves if split in _SPLITS)
    first = [name for name in (*(run.monitor for run in runs), "loss") if name in names]
    return [name for name in dict.fromkeys([*first, *names]) if not name.startswith(_PER_PARAMETER)]


def _curves(charts: list[Markup], left_out: int) -> Content:
    if not charts:
        return tag("p", "Nothing has been logged yet.")
    note = tag("p", f"{left_out:,} more figures are in metrics.jsonl.") if left_out else None
    return tag("h2", "Over the steps"), tag("div", charts, class_="charts"), note


def _parameter_norms(run: Summary) -> Content:
    norms = [
        (max(stretch.high for stretch in curve.stretches), curve.last, name.removeprefix(_PER_PARAMETER))
        for (_, name), curve in run.curves.items()
        if name.startswith(_PER_PARAMETER) and curve.stretches
    ]
    rows = [[name, number(largest), number(last)] for largest, last, name in sorted(norms, reverse=True)]
    listing = table(["parameter", "largest", "latest"], rows)
    return tag("details", tag("summary", "Gradient norm by parameter"), listing) if rows else None


def _differing(mappings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({mapping.get(key) for mapping in mappings}) > 1]


def _versions(run: Summary) -> dict[str, str]:
    return {name: str(version) for name, version in (run.manifest.get("versions") or {}).items()}


def _pairs(values: Mapping[str, str]) -> Markup:
    return tag("dl", (tag("div", tag("dt", key), tag("dd", value)) for key, value in values.items()), class_="pairs")


def _steps(run: Summary) -> str:
    return f"{max([run.latest.get('step', 0), *run.checkpoints]):,}"


def _duration(seconds: float) -> str:
    scale, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / scale:.1f} {unit}"
