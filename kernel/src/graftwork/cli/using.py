"""`evaluate`, `predict` and `export`."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import graftwork
from graftwork.cli import options
from graftwork.cli.predictions import write_predictions
from graftwork.errors import Problem, UserError, report

if TYPE_CHECKING:
    from graftwork import Record

log = logging.getLogger("graftwork")


def evaluate(
    run: options.Run,
    data: options.Data,
    overrides: options.Overrides = None,
    split: Annotated[
        str | None, typer.Option(help="train, val, test or all. By default test, or val if there is no test split.")
    ] = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    base: options.MovedBase = None,
    skip_bad: options.SkipBad = False,
    follow_links: options.FollowLinks = False,
    as_json: options.Json = False,
    show_all: Annotated[bool, typer.Option("--all", help="Print every metric, and not only the main ones.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="A folder for per-example results. The report shows RUN/evaluations/NAME.")
    ] = None,
) -> None:
    """Compute a run's metrics on a dataset. For an index, see `graftwork evaluate INDEX --help`."""
    loaded = graftwork.load(run, checkpoint=checkpoint, device=device, precision=precision, base=base)
    metrics = loaded.evaluate(data, split, overrides, skip_bad=skip_bad, out=out, follow_links=follow_links)
    if as_json:
        options.print_json(metrics)
        return
    if not (show_all or overrides):
        endings = tuple(loaded.task.main_metrics)
        metrics = {name: value for name, value in metrics.items() if name.endswith(endings)} or metrics
    # "bm25/ndcg@10" is shown in a column "bm25", beside "ndcg@10".
    cells = {(name.rpartition("/")[2], name.rpartition("/")[0]): f"{value:.4f}" for name, value in metrics.items()}
    names, columns = dict.fromkeys(name for name, _ in cells), dict.fromkeys(column for _, column in cells)
    header = [["", *(column or "run" for column in columns)]] if len(columns) > 1 else []
    options.print_table(header + [[name, *(cells.get((name, column), "") for column in columns)] for name in names])


def predict(
    run: options.Run,
    overrides: options.Overrides = None,
    text: Annotated[list[str] | None, typer.Option(help="An input text. It may be repeated.")] = None,
    input: Annotated[Path | None, typer.Option(help="A file of records, or a .txt with a text on each line.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Where to write the results. By default, standard output, with files in predictions/."),
    ] = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    base: options.MovedBase = None,
    skip_bad: options.SkipBad = False,
    follow_links: options.FollowLinks = False,
) -> None:
    """Run the trained model on a text, or on a file of inputs."""
    if bool(text) == bool(input):
        raise UserError("Give either --text TEXT or --input FILE.")
    loaded = graftwork.load(run, checkpoint=checkpoint, device=device, precision=precision, base=base)
    rows: Iterable[Record] = [graftwork.Record({"text": each}, "--text") for each in text or ()]
    skipped: list[Problem] = []
    if input:
        source = graftwork.Source(input, loaded.options(overrides), follow_links=follow_links)
        rows, skipped = loaded.task.read_input(source), list(dict.fromkeys(source.problems))
        if skipped and not skip_bad:
            raise UserError(report(skipped, skippable=True), problems=skipped)
    write_predictions(loaded, rows, overrides, out, skipped if skip_bad else None, input)


def export(
    run: options.Run,
    format: Annotated[str, typer.Option(help="A format that the task or adapter offers: onnx, peft, transformers, …")],
    out: Annotated[Path, typer.Option(help="A new path, or that of an earlier export in this format.")],
    checkpoint: options.Checkpoint = "best",
    base: options.MovedBase = None,
    overrides: options.Overrides = None,
) -> None:
    """Export a run for another library, and verify the result."""
    difference = graftwork.load(run, checkpoint=checkpoint, device="cpu", base=base).export(format, out, overrides)
    log.info("Reloaded and compared with the trained model: the largest difference is %.1e.", difference)
    print(out)
