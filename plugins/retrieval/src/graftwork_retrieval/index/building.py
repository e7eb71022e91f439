"""Encoding a corpus into an index, and bringing an index up to date."""

from __future__ import annotations

import copy
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from graftwork import Source, UserError, writing
from graftwork_retrieval import index
from graftwork_retrieval.data.cells import Extra
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.evaluation import Trial, mark_of, queries_of
from graftwork_retrieval.index import origin
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.draft import Draft, clear_all_but
from graftwork_retrieval.index.query_encoder import save_query_encoder
from graftwork_retrieval.index.searching import Index
from graftwork_retrieval.index.stored import Generation
from graftwork_retrieval.ranking import FUSION_DEPTH
from graftwork_retrieval.retriever import Retriever
from graftwork_retrieval.tokens import Tokens

log = logging.getLogger("graftwork")

PathLike = str | os.PathLike[str]
Data = Any
"""A path, or whatever else `graftwork.train` takes: a list, a DataFrame, a Dataset."""


def build_index(
    run: PathLike | None,
    data: Data,
    out: PathLike,
    *,
    update: bool = False,
    dimensions: int | None = None,
    hybrid: bool = False,
    val: Data | None = None,
    faiss: bool = False,
    max_length: int | None = None,
    header: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    checkpoint: str | int = "best",
    device: str = "auto",
    precision: str = "auto",
) -> Index:
    """Index the documents of `data`: a folder or file of them, or a list, DataFrame or Dataset.

    `run` is a run, or a model's name or folder; such a model takes the task's `settings`: `{"query_prefix": "q: "}`.
    With `hybrid`, BM25 is stored too, at the weight that is best on `val`: by default the run's own validation data.
    Documents are cut at `max_length` tokens, by default as in training. `header` states a bare list's columns.
    With `update`, an index at `out` follows `data`; what is not given, `run` and `data` too, stays as it was.
    """
    out = Path(os.path.abspath(out))
    is_update = update and (out / index.MANIFEST).exists()
    if not is_update and (out.is_file() or (out.is_dir() and any(out.iterdir()))):
        fix = ", or pass --update" if (out / index.MANIFEST).exists() else ""
        raise UserError(f"--out {out}: it exists, and nothing is overwritten. Name a new folder{fix}.")
    if not is_update and (run is None or data is None):
        raise UserError(f"--out {out}: there is no index yet. Give a MODEL and --data to build one.")

    with _work_folder(out) as work:
        old = Generation.current(out) if is_update else None
        before = old.manifest if old else {}
        source, reading = _find_data(data, {"columns": dict(columns or {}), "header": list(header)}, before, out)
        if faiss := faiss or before.get("faiss_recall") is not None:
            neighbours.import_faiss()
        if old:
            clear_all_but(before["generation"], out)
            retriever = origin.reopen(before, out, run, device, precision)
        else:
            assert run is not None
            retriever = Retriever.open(
                run, checkpoint=checkpoint, device=device, precision=precision, settings=settings
            )
        if val is not None and not retriever.run:
            raise UserError("--val: labelled queries are read through a run. Make one with `train … train.steps=0`.")
        tokens = copy.copy(retriever.task.tokens["document"])
        if length := before.get("max_length") or (None if old else max_length):
            tokens.recipe = tokens.recipe.with_length(length, "--max-length")
        length = tokens.recipe.max_length
        if old:
            _refuse_changes(before | {"max_length": length}, dimensions, max_length, checkpoint, settings or {})
        width = before.get("dimensions") or _width(retriever, dimensions)

        draft = _read(source, reading, retriever, tokens, skip_bad, work, old)
        weight, queries = before.get("hybrid_weight"), None
        if val is not None or (hybrid and weight is None) or (faiss and not old):
            weight, queries = _validate(retriever, val, width, hybrid or weight is not None)
        manifest = origin.describe(retriever, out) | {"data": reading, "documents": draft.count, "dimensions": width}
        manifest |= {"max_length": length, "fields": draft.fields, "hybrid_weight": weight}
        if old and _is_same(old, draft, manifest, faiss):
            log.info("The index is up to date: %s documents.", f"{draft.count:,}")
        else:
            draft.encode(
                lambda texts: retriever.embed(texts, "document", width, tokens), width, [retriever.identity, length]
            )
            draft.forget_additions()
            if weight is not None:
                draft.add_bm25()
            if before.get("format_version", 1) == 1:
                save_query_encoder(retriever, draft.folder / index.QUERY_ENCODER)
            draft.publish(out, manifest | {"faiss_recall": draft.add_faiss(width, queries) if faiss else None})
            changes = f": encoded {len(draft.new):,}, dropped {draft.dropped:,}" if old else ""
            log.info("Indexed %s documents%s.", f"{draft.count:,}", changes)
    return Index(out, device=device)


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """Locked. After a failure it stays, if it holds vectors to continue from."""
    work = out.with_name(f".{out.name}.building")
    with writing(out):
        work.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(work / "lock", timeout=0):
                try:
                    yield work
                    (work / "key").unlink(missing_ok=True)
                finally:
                    if not (work / "key").exists():
                        shutil.rmtree(work, ignore_errors=True)
        except filelock.Timeout:
            raise UserError(f"--out {out}: another process is building this index. Wait for it.") from None


def _find_data(data: Data, reading: dict[str, Any], before: dict[str, Any], out: Path) -> tuple[Source, dict[str, Any]]:
    """The data, and for the manifest where it is and how it is read."""
    stored = before.get("data") or {}
    places = origin.places(stored, out) if "path" in stored else []
    if data is None:
        data = next((place for place in places if place.exists()), None)
        if data is None:
            cause = f"its documents are not at {places[-1]}" if places else "it does not know where its documents are"
            raise UserError(f"--out {out}: {cause}. Name them with --data.")
    if not isinstance(data, str | os.PathLike):
        return Source(data), reading
    if Path(os.path.abspath(data)) in places:
        reading = {name: given or stored[name] for name, given in reading.items()}
    return Source(data), origin.located(data, out) | reading


def _refuse_changes(
    before: dict[str, Any],
    dimensions: int | None,
    max_length: int | None,
    checkpoint: str | int,
    settings: Mapping[str, Any],
) -> None:
    """Of what every vector depends on."""
    step = (before["run"] or {}).get("step")
    changes = {
        f"--dimensions {dimensions}": dimensions not in (None, before["dimensions"]),
        f"--max-length {max_length}": max_length not in (None, before["max_length"]),
        f"--checkpoint {checkpoint}": str(checkpoint).isdigit() and int(checkpoint) != step,
    }
    built_with = (before["pretrained"] or {}).get("settings", {})
    changes |= {f"task.{name}={value}": built_with.get(name) != str(value) for name, value in settings.items()}
    if changed := [flag for flag, differs in changes.items() if differs]:
        raise UserError(f"{changed[0]}: the index was built otherwise. Leave it out, or build a new index.")


def _width(retriever: Retriever, dimensions: int | None) -> int:
    width = retriever.embed([], "document", dimensions).shape[1]
    if dimensions and width not in (retriever.model.width, *retriever.task.settings.matryoshka):
        log.warning("Unless the model was trained for %d dimensions (task.matryoshka), search will be worse.", width)
    return width


def _read(
    source: Source,
    reading: dict[str, Any],
    retriever: Retriever,
    tokens: Tokens,
    skip_bad: bool,
    work: Path,
    old: Generation | None,
) -> Draft:
    roles = dict(reading["columns"])
    extra = Extra(roles.pop("extra", retriever.task.settings.columns.get("document_extra")), "columns.extra")
    draft = Draft(work, read_passages(source, tokens, columns=roles, extra=extra, header=reading["header"]), old)
    if source.problems and skip_bad and draft.count:
        for problem in dict.fromkeys(source.problems):
            log.warning("Left out: %s", problem)
    elif source.problems:
        try:
            source.raise_problems()
        except UserError as error:
            fix = " Fix the data, or pass --skip-bad to go on without them." if draft.count else ""
            raise UserError(f"{error}{fix}") from None
    if not draft.count:
        raise UserError(f"{source.path}:1: the corpus is empty: no row has a text. Check that it is the right file.")
    if draft.empty:
        log.warning("%s: %d documents have no text, and are left out.", source.path, draft.empty)
    if len(draft.new):
        _say_what_is_cut(tokens, draft)
    return draft


def _is_same(old: Generation, draft: Draft, manifest: dict[str, Any], faiss: bool) -> bool:
    has_documents = old.manifest["files"][old.path(index.DOCUMENTS).name] == draft.digest
    return (
        has_documents
        and old.manifest | manifest == old.manifest
        and faiss == (old.manifest["faiss_recall"] is not None)
    )


def _say_what_is_cut(tokens: Tokens, draft: Draft) -> None:
    """Before the encoding, which takes far longer."""
    lengths = np.concatenate([tokens.count(texts) for _, texts in draft.chunks(draft.new, "Counting tokens")])
    limit, most = tokens.recipe.max_length, tokens.recipe.positions
    if cut := int((lengths > limit).sum()):
        fix = "Split them into passages"
        if limit < most:
            fix += f", or give --max-length {min(most, lengths.max())}"
        log.warning(
            "%s of %s documents are cut at %d tokens, so %.0f%% of all tokens are embedded. %s.",
            f"{cut:,}",
            f"{len(lengths):,}",
            limit,
            np.floor(100 * np.minimum(lengths, limit).sum() / lengths.sum()),
            fix,
        )


def _validate(retriever: Retriever, val: Data | None, width: int, hybrid: bool) -> tuple[float | None, Any]:
    """The hybrid's weight, and real queries on which to measure FAISS."""
    run, task = retriever.run, retriever.task
    if run is None:
        return 0.5 if hybrid else None, None
    stored = run.manifest()["data"]
    data = (stored["val"] or stored["path"]) if val is None else val
    if val is None and not (os.path.exists(data) and "val" in stored["examples"]):
        if hybrid:
            log.warning("The run has no validation data at hand, so the model and BM25 get equal weight. Give --val.")
        return 0.5 if hybrid else None, None
    dataset = run.dataset(data, "val", skip_bad=stored["skip_bad"])
    if mark_of(dataset):  # words copied from the passages would favour BM25
        if hybrid:
            log.info("Hybrid: the model and BM25 get equal weight. Labelled queries, as --val, would choose it.")
        return 0.5 if hybrid else None, None
    model = retriever.model
    queries, weight = queries_of(dataset), None
    with run.inferring() as context:
        vectors = model.encode([query.tokens for query in queries], "query", width)
        if hybrid:
            trial = Trial(dataset, context, task.settings.validation_documents, width)
            weight = trial.best_weight(queries, trial.dense(model, queries, FUSION_DEPTH))
            log.info(
                "Hybrid: the model gets weight %.1f and BM25 %.1f, best on %d queries.",
                weight,
                1 - weight,
                len(queries),
            )
    return weight, vectors if len(queries) >= 50 else None
