"""The commands `index`, `search` and `mine`."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from graftwork import UserError

log = logging.getLogger("graftwork")

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A retrieval run.")]
Checkpoint = Annotated[str, typer.Option(help="The checkpoint to use: best, last, or a step number.")]
Device = Annotated[str, typer.Option(help="The device to run on. See `graftwork list devices`.")]
Precision = Annotated[
    str,
    typer.Option(help="fp32, bf16, fp16 or int8. auto means fp32 on a CPU, and otherwise the precision of training."),
]
IndexPath = Annotated[Path, typer.Argument(metavar="INDEX", help="A folder made by `graftwork index`.")]
Rerank = Annotated[
    str | None, typer.Option(help="Rerank the hits with this cross-encoder: a name, a folder, or a rerank run.")
]
RerankDepth = Annotated[int, typer.Option(min=1, help="How many candidates to rerank. At least --top are reranked.")]
QueryModel = Annotated[
    Path | None,
    typer.Option(
        help="The index's model, if it has moved. Or a static run distilled from that model, for faster queries."
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="columns.ROLE=NAME names the column for id, title, text, or extra (a field to append). "
        "A model that does not come from a graftwork run also takes task.query_prefix, "
        "task.document_prefix, task.pooling and task.similarity.",
    ),
]
_MODEL_SETTINGS = ("query_prefix", "document_prefix", "pooling", "similarity")


def index(
    out: Annotated[Path, typer.Option(help="A new folder, or an index to update or build again.")],
    run: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A retrieval run, or a bi-encoder's name or folder.")
    ] = None,
    columns: Columns = None,
    data: Annotated[Path | None, typer.Option(help="A folder of documents, or a file of records.")] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Encode new and changed documents, and remove deleted ones.")
    ] = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip files and rows that cannot be read, and list them.")
    ] = False,
    allow_delete: Annotated[
        bool,
        typer.Option(
            "--allow-delete", help="Allow large deletions, and delete the passages of files that can no longer be read."
        ),
    ] = False,
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Also read links that lead out of the --data folder.")
    ] = False,
    fields: Annotated[
        str | None,
        typer.Option(
            help="The fields to store and return with hits, such as year,author. "
            "By default, all that do not look like secrets."
        ),
    ] = None,
    hybrid: Annotated[
        bool, typer.Option("--hybrid", help="Add BM25 keyword search, with a weight tuned on validation data.")
    ] = False,
    val: Annotated[
        Path | None,
        typer.Option(help="Labelled queries for tuning the hybrid weight. By default, the run's validation data."),
    ] = None,
    faiss: Annotated[bool, typer.Option("--faiss", help="Add approximate search, for a large corpus.")] = False,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Truncate embeddings to this many dimensions.")] = None,
    max_length: Annotated[
        int | None, typer.Option(min=4, help="The most tokens in a passage. By default, as in training.")
    ] = None,
    header: Annotated[str, typer.Option(help="The columns of a file without a header, such as id,-,title,text.")] = "",
    checkpoint: Checkpoint = "best",
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Encode a corpus for search. If it is interrupted, the same command continues it."""
    from graftwork_retrieval.index.building import build_index

    roles = named_columns(columns, "columns.text=NAME")
    settings = {name: roles.pop(name) for name in _MODEL_SETTINGS if name in roles}
    build_index(
        run,
        data,
        out,
        update=update,
        skip_bad=skip_bad,
        allow_delete=allow_delete,
        follow_links=follow_links,
        fields=None if fields is None else _names(fields),
        settings=settings,
        dimensions=dimensions,
        hybrid=hybrid,
        val=val,
        faiss=faiss,
        max_length=max_length,
        header=_names(header),
        columns=roles,
        checkpoint=checkpoint,
        device=device,
        precision=precision,
    )
    print(out)


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def named_columns(arguments: list[str] | None, example: str) -> dict[str, str]:
    """Parse KEY=VALUE arguments. A key may start with `task.` or `columns.`, which is dropped."""
    values = {}
    for text in arguments or ():
        key, equals, value = text.removeprefix("task.").removeprefix("columns.").partition("=")
        if not equals:
            raise UserError(f'"{text}" does not name a column. Write {example}.')
        values[key] = value
    return values


def search(
    index: IndexPath,
    query: Annotated[str | None, typer.Argument(metavar="[QUERY]", help="What to search for.")] = None,
    input: Annotated[
        Path | None, typer.Option(help="A file of queries: records, or a .txt with one on each line.")
    ] = None,
    top: Annotated[int, typer.Option("--top", "-k", min=1, help="How many hits to return for each query.")] = 10,
    mode: Annotated[
        str | None,
        typer.Option(
            help="dense, exact, bm25 or hybrid. By default, hybrid if the index has BM25, and otherwise dense."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="Search only documents with this field value. May be repeated."),
    ] = None,
    rerank: Rerank = None,
    rerank_depth: RerankDepth = 20,
    run: QueryModel = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print the hits as a JSON array. With --input, print one JSON line per query."),
    ] = False,
) -> None:
    """Search an index."""
    if (query is None) == (input is None):
        raise UserError("Give either a QUERY or --input FILE.")
    filters: dict[str, list[str]] = {}
    for condition in where or ():
        name, equals, value = condition.partition("=")
        if not (equals and name.strip()):
            raise UserError(f"--where {condition}: write FIELD=VALUE, such as source=minutes.md.")
        filters.setdefault(name.strip(), []).append(value)
    from graftwork_retrieval.index import searching

    queries = _read_queries(input) if input else [("1", query or "")]
    opened = searching.Index(index, run=run, device=device, precision=precision)
    found = opened.search_many(
        [text for _, text in queries], top, mode, where=filters, rerank=rerank, rerank_depth=rerank_depth
    )
    for (name, text), hits in zip(queries, found, strict=True):
        if as_json:
            listed = searching.as_json(hits)
            print(json.dumps({"id": name, "query": text, "hits": listed} if input else listed))
            continue
        if input:
            print(f"\n{one_line(text)}")
        for rank, hit in enumerate(hits, start=1):
            similarity = "" if hit.similarity in (None, hit.score) else f"  (similarity {hit.similarity:.3f})"
            page = f" p. {hit.fields['page']}" if "page" in hit.fields else ""
            body = hit.text.removeprefix(hit.title).strip() or hit.text
            headings = hit.title if len(hit.title) <= 60 else f"…{hit.title[-59:]}"  # the innermost ones come last
            title = f"  [{one_line(headings)}]" if body != hit.text else ""
            print(f"{rank:3}  {hit.score:7.4f}{similarity}  {one_line(hit.id + page)}{title}  {one_line(body)}")
        if not hits:
            causes = [" and ".join(where)] if where else []
            conditions = " and ".join(causes + ["any of these words"] * (mode == "bm25"))
            log.info("No document has %s.%s", conditions, opened.filter_hint(filters))


def _read_queries(path: Path) -> list[tuple[str, str]]:
    from graftwork import Source
    from graftwork_retrieval.data.collections import read_texts

    source = Source(path)
    queries = list(read_texts(source, path, "queries"))
    for each in queries:
        if not each.text:
            source.reject(each.place, "the query is empty. Fill it in, or remove the row.")
    source.raise_problems()
    if not queries:
        raise UserError(f"{path}:1: the file holds no query. Add one.")
    return [(each.id, each.text) for each in queries]


def one_line(text: str) -> str:
    """Shorten a text to one line, without control characters, which the terminal would obey."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[:400]).split())
    return line if len(line) <= 100 else f"{line[:99]}…"


def mine(
    run: Run,
    data: Annotated[Path | None, typer.Option(help="Labelled queries. By default, the run's training data.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSON lines file. By default, standard output.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="How many negatives to mine for each query. By default, task.mine, or 5.")
    ] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Mine from this many top results (task.mine_depth).")] = None,
    margin: Annotated[
        float | None,
        typer.Option(
            help="Mine only passages that score at least this far below the best positive (task.mine_margin)."
        ),
    ] = None,
    held_out: Annotated[
        bool,
        typer.Option("--held-out", help="Also mine documents that are relevant only to validation or test queries."),
    ] = False,
    checkpoint: Checkpoint = "best",
    device: Device = "auto",
) -> None:
    """Write each training query with its positives and hard negatives, in a format that `train` reads."""
    from graftwork import write_output

    changes = {"mine": count, "mine_depth": depth, "mine_margin": margin, "mine_held_out": held_out or None}
    lines = _mined_lines(run, data, {k: v for k, v in changes.items() if v is not None}, checkpoint, device)
    if out is None:
        for line in lines:
            print(line)
        return
    with write_output(out, "mine") as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
    print(out)


def _mined_lines(run: Path, data: Path | None, changes: dict[str, Any], checkpoint: str, device: str) -> Iterator[str]:
    """This is a generator, so that an --out that already exists is refused before any work starts."""
    from graftwork_retrieval.embedding import open_run
    from graftwork_retrieval.task import Retrieval
    from graftwork_retrieval.training import mining

    loaded, task = open_run(run, checkpoint, device)
    if not isinstance(task, Retrieval):
        raise UserError(f"{run}: this is a static model. Mine with its teacher, which finds harder negatives.")
    stored = loaded.manifest()["data"]
    settings = task.settings.model_copy(update={"mine": task.settings.mine or 5, "mine_probability": 1.0} | changes)
    dataset = loaded.dataset(data or stored["path"], "train", skip_bad=stored["skip_bad"])
    model: Any = loaded.model
    with loaded.inferring() as context:
        mined = mining.mine(model, dataset, context, settings)
    for row in mining.as_rows(dataset, mined):
        yield json.dumps(row, ensure_ascii=False)
