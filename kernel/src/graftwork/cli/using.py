"""`evaluate`, `predict` and `export`."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graftwork
from graftwork.cli import options
from graftwork.errors import Problem, UserError, report
from graftwork.progress import printable, track

if TYPE_CHECKING:
    from graftwork import Output, Record, Run

log = logging.getLogger("graftwork")


def evaluate(
    run: options.Run,
    data: options.Data,
    overrides: options.Overrides = None,
    split: Annotated[str | None, typer.Option(help="train, val, test or all. Default: test, else val.")] = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    base: options.MovedBase = None,
    skip_bad: options.SkipBad = False,
    as_json: options.Json = False,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the details. The report shows those in RUN/evaluations/NAME.")
    ] = None,
) -> None:
    """Measure a run on data."""
    figures = graftwork.load(run, checkpoint=checkpoint, device=device, precision=precision, base=base).evaluate(
        data, split, overrides, skip_bad=skip_bad, out=out
    )
    if as_json:
        options.print_json(figures)
        return
    # "bm25/ndcg@10" is shown in a column "bm25", beside "ndcg@10".
    cells = {(name.rpartition("/")[2], name.rpartition("/")[0]): f"{value:.4f}" for name, value in figures.items()}
    names, columns = dict.fromkeys(name for name, _ in cells), dict.fromkeys(column for _, column in cells)
    header = [["", *(column or "run" for column in columns)]] if len(columns) > 1 else []
    options.print_table(header + [[name, *(cells.get((name, column), "") for column in columns)] for name in names])


def predict(
    run: options.Run,
    overrides: options.Overrides = None,
    text: Annotated[list[str] | None, typer.Option(help="A text to predict; may be repeated.")] = None,
    input: Annotated[Path | None, typer.Option(help="A file of records, or a .txt with a text on each line.")] = None,
    out: Annotated[Path | None, typer.Option(help="Results. Default: standard output; files in predictions/.")] = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    base: options.MovedBase = None,
    skip_bad: options.SkipBad = False,
) -> None:
    """Apply a run to a text, or to a file of them."""
    if bool(text) == bool(input):
        raise UserError("Give either --text TEXT or --input FILE.")
    loaded = graftwork.load(run, checkpoint=checkpoint, device=device, precision=precision, base=base)
    rows: Iterable[Record] = [graftwork.Record({"text": each}, "--text") for each in text or ()]
    skipped: list[Problem] = []
    if input:
        source = graftwork.Source(input, loaded.options(overrides))
        rows, skipped = loaded.task.read_input(source), list(dict.fromkeys(source.problems))
        if skipped and not skip_bad:
            raise UserError(report(skipped, skippable=True), problems=skipped)
    write_predictions(loaded, rows, overrides, out, skipped if skip_bad else None)


def export(
    run: options.Run,
    format: Annotated[str, typer.Option(help="As the task or adapter offers: onnx, peft, transformers, …")],
    out: Annotated[Path, typer.Option(help="A new path.")],
    checkpoint: options.Checkpoint = "best",
    base: options.MovedBase = None,
    overrides: options.Overrides = None,
) -> None:
    """Write a run in another library's format, checked against the trained model."""
    difference = graftwork.load(run, checkpoint=checkpoint, device="cpu", base=base).export(format, out, overrides)
    log.info("Reloaded and compared with the trained model: the largest difference is %.1e.", difference)
    print(out)


def write_predictions(
    run: Run,
    rows: Iterable[Mapping[str, Any]],
    overrides: list[str] | None,
    out: Path | None,
    skipped: list[Problem] | None = None,
) -> None:
    """Values go to standard output or into `out`; files to `out`/ID.SUFFIX. With `skipped`, bad rows join that list."""
    from graftwork.run.files import atomic

    taken: set[str] = set()
    replaced: list[Path] = []

    def saving_files() -> Iterator[tuple[Record, Output]]:
        row = None
        for row, output in track(run._predictions(rows, overrides, skipped), "Predicting"):
            stem = _file_stem(row.text("id"), taken) if output.files else ""
            for suffix, content in output.files.items():
                path = (out or Path("predictions")) / f"{stem}{suffix}"
                if path.exists():
                    replaced.append(path)
                with atomic(path) as partial:
                    partial.write_bytes(content)
                print(path)
            if out or not output.files:
                yield row, output
        if skipped and row is None:
            raise UserError(f"{report(skipped)} No other row is left.", problems=skipped)
        if skipped:
            log.warning("Left out:\n%s", report(skipped))

    name, lines = run.task.format_predictions(saving_files())
    if out is None:
        sys.stdout.writelines(map(printable, lines) if sys.stdout.isatty() else lines)
    else:
        if (out / name).exists():
            replaced.append(out / name)
        with atomic(out / name) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        if not taken:
            print(out / name)
    if replaced:
        others = f" and {len(replaced) - 1:,} more" if len(replaced) > 1 else ""
        log.warning("This replaced %s%s. To keep earlier results, name another --out.", replaced[0], others)


def _file_stem(row_id: str, taken: set[str]) -> str:
    """An id as a file name that stays in its folder and replaces no other row's file."""
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", row_id).encode()[:200].decode(errors="ignore")
    stem, number = safe, 1
    while stem.casefold() in taken:
        number += 1
        stem = f"{safe}-{number}"
    if stem != row_id:
        log.warning('The id "%s" is repeated, or is no plain file name. Its files are named "%s".', row_id, stem)
    taken.add(stem.casefold())
    return stem
