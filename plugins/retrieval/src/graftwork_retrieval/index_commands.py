"""The commands `evaluate` and `export`, when they are given an index."""

from __future__ import annotations

import json
import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graftwork import UserError
from graftwork_retrieval.commands import (
    Device,
    IndexPath,
    Precision,
    QueryModel,
    Rerank,
    RerankDepth,
    named_columns,
    one_line,
)

if TYPE_CHECKING:
    from graftwork_retrieval.index.evaluation import Results

log = logging.getLogger("graftwork")

_FAILURES_SHOWN = 10


def evaluate(
    index: IndexPath,
    data: Annotated[Path, typer.Option(help="A table of questions, each with a file's name or a passage's id.")],
    columns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="columns.query=NAME and columns.positive=NAME name the columns."),
    ] = None,
    rerank: Rerank = None,
    rerank_depth: RerankDepth = 20,
    run: QueryModel = None,
    device: Device = "auto",
    precision: Precision = "auto",
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip bad rows, and list them.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="A JSON lines file for each question's ranks and hits.")] = None,
) -> None:
    """Measure an index on labelled questions, in each of its search modes."""
    from graftwork import Source, write_output
    from graftwork_retrieval.index.evaluation import read_labelled, search_each_way
    from graftwork_retrieval.index.searching import Index
    from graftwork_retrieval.index.stored import Generation

    chosen = named_columns(columns, "columns.query=NAME or columns.positive=NAME")
    generation = Generation(index)
    source = Source(data)
    questions = read_labelled(generation, source, chosen)
    if not (skip_bad and questions):
        source.raise_problems()
    for problem in source.problems:
        log.warning("Left out: %s", problem)
    if not questions:
        raise UserError(f"{data}:1: the file holds no question. Add one.")

    with write_output(out, "evaluate") if out else nullcontext() as partial:
        opened = Index(index, run=run, device=device, precision=precision)
        results = search_each_way(opened, generation, questions, rerank=rerank, rerank_depth=rerank_depth)
        if partial:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in results.details())
            partial.write_text("".join(lines), encoding="utf-8")
    if as_json:
        print(json.dumps(results.metrics()))
    else:
        _print(results)


def _print(results: Results) -> None:
    print(*results.verdict(), "", sep="\n")
    print(f"{'':<8}" + "".join(f"{name:>11}" for name in results.by_question[results.deployed]))
    for mode, metrics in results.by_question.items():
        print(f"{mode:<8}" + "".join(f"{values.mean():>11.3f}" for values in metrics.values()))
    failed = [row for row in results.details() if row["rank"] is None]
    more = " --out FILE lists them all." if len(failed) > _FAILURES_SHOWN else ""
    print(f"\nQuestions without a right hit in the top 10: {len(failed):,}.{more}")
    for row in failed[:_FAILURES_SHOWN]:
        print(f"  {one_line(row['query'])}")
        print(f"    wanted {one_line(', '.join(row['labels']))}; found {one_line(', '.join(row['found'][:3]))}")


def export(
    index: IndexPath,
    out: Annotated[Path, typer.Option(help="A new file, or an earlier export.")],
    format: Annotated[str, typer.Option(help="The file format. Only parquet is supported.")] = "parquet",
) -> None:
    """Write an index's ids, texts, fields and embeddings to one file, for a vector database."""
    from graftwork import write_output
    from graftwork_retrieval.index.parquet import write_parquet
    from graftwork_retrieval.index.stored import Generation

    if format != "parquet":
        raise UserError(f"--format {format}: an index is exported as parquet. For its model, give the run.")
    with write_output(out, "export parquet") as partial:
        write_parquet(Generation(index, thorough=True), partial)
    print(out)
