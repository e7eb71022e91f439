"""Encoding a corpus into an index, and bringing an index up to date."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Dataset, Run, Source, UserError
from graftwork_retrieval import index
from graftwork_retrieval.data.cells import Extra
from graftwork_retrieval.data.collections import Text
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.evaluation.measuring import CorpusSearcher, metric_prefix_of, queries_of
from graftwork_retrieval.evaluation.ranking import FUSION_DEPTH
from graftwork_retrieval.index import origin
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.deletions import count_deleted, is_large_share, unreadable_passages
from graftwork_retrieval.index.draft import Draft
from graftwork_retrieval.index.fields import FieldChoice
from graftwork_retrieval.index.folder import IndexFolder
from graftwork_retrieval.index.locations import PathLike, is_unrecorded
from graftwork_retrieval.index.query_encoder import save_query_encoder
from graftwork_retrieval.index.reading import Data, Reading, find_data
from graftwork_retrieval.index.retriever import Retriever
from graftwork_retrieval.index.searching import Index
from graftwork_retrieval.index.stored import Generation
from graftwork_retrieval.pretrained.tokens import Tokens

log = logging.getLogger("graftwork")

MAX_ID = 2000
"""The most characters in an id, which is stored with each of the row's passages."""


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
    fields: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    follow_links: bool = False,
    allow_delete: bool = False,
    checkpoint: str | int = "best",
    device: str = "auto",
    precision: str = "auto",
) -> Index:
    """Index the documents of `data`: a folder or file of them, or a list, DataFrame or Dataset.

    `run` is a run, or a pretrained model's name or folder. A pretrained model also takes task `settings`, such as
    `{"query_prefix": "q: "}`.
    With `hybrid`, BM25 is stored too, with a weight tuned on `val`, which defaults to the run's validation data.
    Documents are cut at `max_length` tokens, by default as in training. `header` names the columns of a file
    that has no header.
    `fields` names the fields to store; by default, all that do not look like secrets.
    With `update`, the index at `out` is brought up to date. Arguments that you leave out, including `run` and
    `data`, keep the values that it was built with.
    Without it, an index at `out` is built again. Either way, deleting a large share of it needs `allow_delete`.
    """
    out = Path(os.path.abspath(out))
    with IndexFolder(out) as folder, folder.work() as work:
        is_update = update and folder.has_index
        if not is_update and (run is None or data is None):
            fix = ", or pass --update" if folder.has_index else ""
            raise UserError(f"--out {out}: give a MODEL and --data to build an index{fix}.")
        old = _open_old(folder, is_update)
        old_manifest = old.manifest if old and is_update else {}

        options = {"columns": dict(columns or {}), "header": list(header), "follow_links": follow_links}
        reading = find_data(data, options, old, is_update, out)
        if faiss := faiss or old_manifest.get("faiss_recall") is not None:
            neighbours.import_faiss()
        if is_update:
            retriever = origin.reopen(old_manifest, out, run, device, precision, if_pruned=checkpoint)
        else:
            assert run is not None
            retriever = Retriever.open(
                run, checkpoint=checkpoint, device=device, precision=precision, settings=settings
            )
        if val is not None and not retriever.run:
            raise UserError(
                "--val: labelled queries can only be used with a graftwork run. "
                "Create one with `train … train.steps=0`."
            )
        tokens = copy.copy(retriever.task.tokens["document"])
        if length := old_manifest.get("max_length") if is_update else max_length:
            tokens.recipe = tokens.recipe.with_length(length, "--max-length")
        width = old_manifest.get("dimensions") or _width(retriever, dimensions)
        chosen = old_manifest.get("chosen_fields") if fields is None else list(fields)
        manifest: dict[str, Any] = {
            "format_version": index.FORMAT_VERSION,
            **origin.describe(retriever, out),
            "data": reading.for_manifest,
            "chosen_fields": chosen,
            "dimensions": width,
            "max_length": tokens.recipe.max_length,
        }
        if is_update:
            _refuse_changes(manifest, dimensions, max_length, checkpoint, settings or {})

        choice = FieldChoice(chosen)
        draft = Draft(work, folder.next_generation(), choice, old)
        _read(draft, reading, retriever, tokens, skip_bad)
        if old and (is_update or reading.is_same_place) and not allow_delete:
            draft.add(unreadable_passages(reading.source, old.documents(draft.missing_rows()), set(draft.sources)))
        draft.finish_reading()
        choice.require_known(fields or ())
        if old:
            _refuse_large_deletion(old, draft, reading, allow_delete)
        choice.report(draft.fields)

        has_same_model = is_update and (not retriever.run or retriever.run.step == old_manifest["run"]["step"])
        reused = old if has_same_model else None
        rows = draft.added if reused else np.arange(len(draft))
        if len(rows):
            _warn_of_truncation(tokens, draft, rows)
        weight = old_manifest.get("hybrid_weight")
        queries = None
        if val is not None or (hybrid and weight is None) or (faiss and not is_update):
            weight, queries = _validate(retriever, val, width, hybrid or weight is not None)
        manifest |= {"documents": len(draft), "fields": draft.fields, "hybrid_weight": weight}
        if reused and _is_same(reused, draft, manifest, faiss):
            log.info("The index is up to date: %s documents.", f"{len(draft):,}")
        else:
            _complete(draft, rows, manifest, retriever, tokens, reused, faiss, queries)
            folder.publish_generation(draft.folder)
            changes = f": encoded {len(rows):,}, dropped {len(draft.gone):,}" if old else ""
            log.info("Indexed %s documents%s.", f"{len(draft):,}", changes)
    needs_model_path = is_unrecorded(manifest["run"] or manifest["pretrained"]) and not Generation(out).query_encoder
    return Index(out, run=run if needs_model_path else None, device=device)


def _open_old(folder: IndexFolder, is_update: bool) -> Generation | None:
    """The index that is about to be replaced. A damaged one cannot be updated, but it can be built again."""
    if not folder.has_index:
        return None
    try:
        old = Generation(folder.path, thorough=True)
    except UserError:
        if is_update:
            raise
        return None
    folder.remove_unused()
    return old


def _complete(
    draft: Draft,
    rows: np.ndarray,
    manifest: dict[str, Any],
    retriever: Retriever,
    tokens: Tokens,
    reused: Generation | None,
    faiss: bool,
    queries: Any,
) -> None:
    """Write the embeddings and search structures. `reused` is the old generation, if it has the same model."""
    width = manifest["dimensions"]
    depends_on = [retriever.identity, manifest["max_length"]]
    draft.encode(lambda texts: retriever.embed(texts, "document", width, tokens), rows, width, depends_on)
    if manifest["hybrid_weight"] is not None:
        draft.add_bm25()
    recall = None
    if faiss:
        earlier = reused.faiss if reused and reused.manifest["faiss_recall"] is not None else None
        recall = draft.add_faiss(width, queries, earlier)
    inherited = []
    if reused and reused.query_encoder:
        inherited.append(reused.folder / reused.query_encoder)
    elif not reused or reused.manifest["format_version"] == 1:
        save_query_encoder(retriever, draft.path(index.QUERY_ENCODER))
    draft.seal(manifest | {"faiss_recall": recall}, inherited)
    _report_unrecorded_paths(manifest, bool(inherited) or draft.path(index.QUERY_ENCODER).exists())


def _refuse_changes(
    manifest: dict[str, Any],
    dimensions: int | None,
    max_length: int | None,
    checkpoint: str | int,
    settings: Mapping[str, Any],
) -> None:
    """Refuse changes to anything that every embedding depends on."""
    step = (manifest["run"] or {}).get("step")
    changes = {
        f"--dimensions {dimensions}": dimensions not in (None, manifest["dimensions"]),
        f"--max-length {max_length}": max_length not in (None, manifest["max_length"]),
        f"--checkpoint {checkpoint}": str(checkpoint).isdigit() and int(checkpoint) != step,
    }
    built_with = (manifest["pretrained"] or {}).get("settings", {})
    changes |= {f"task.{name}={value}": built_with.get(name) != str(value) for name, value in settings.items()}
    if changed := [flag for flag, differs in changes.items() if differs]:
        raise UserError(
            f"{changed[0]}: the index was built with a different value. "
            "Leave it out, or build the index again without --update."
        )


def _width(retriever: Retriever, dimensions: int | None) -> int:
    width = retriever.embed([], "document", dimensions).shape[1]
    if dimensions and width not in (retriever.model.width, *getattr(retriever.task.settings, "matryoshka", ())):
        log.warning("Unless the model was trained for %d dimensions (task.matryoshka), search will be worse.", width)
    return width


def _read(draft: Draft, reading: Reading, retriever: Retriever, tokens: Tokens, skip_bad: bool) -> None:
    source = reading.source
    roles = dict(reading.options["columns"])
    extra = Extra(roles.pop("extra", retriever.task.settings.columns.get("document_extra")), "columns.extra")
    passages = read_passages(source, tokens, columns=roles, extra=extra, header=reading.options["header"])
    draft.add(_usable(passages, source))
    if source.problems and skip_bad and len(draft):
        for problem in dict.fromkeys(source.problems):
            log.warning("Left out: %s", problem)
    elif source.problems:
        try:
            source.raise_problems()
        except UserError as error:
            fix = " Fix the data, or pass --skip-bad to skip them." if len(draft) else ""
            raise UserError(f"{error}{fix}") from None
    if not len(draft):
        raise UserError(f"{source.path}:1: the corpus is empty: no row has a text. Check that it is the right file.")


def _usable(passages: Iterable[Text], source: Source) -> Iterator[Text]:
    empty = 0
    for passage in passages:
        if not passage.text:
            empty += 1
        elif len(passage.id) > MAX_ID:
            source.reject(passage.place, f"the id is over the limit of {MAX_ID:,} characters. Shorten it.")
        else:
            yield passage
    if empty:
        source.warn(f"{source.path}: {empty} documents have no text, and are left out.")


def _refuse_large_deletion(old: Generation, draft: Draft, reading: Reading, allow_delete: bool) -> None:
    deleted = len(draft.gone)
    if reading.is_same_place and is_large_share(deleted, len(old)):
        deleted = count_deleted(old.documents(draft.gone), draft.documents(draft.added))
    if not is_large_share(deleted, len(old)):
        return
    path = reading.source.path
    share = f"{deleted:,} of its {len(old):,} passages"
    if reading.is_guessed:
        raise UserError(
            f"--out {old.folder}: the index has moved, and {path} lacks {share}, so these may be other documents. "
            "Nothing was changed. Name the right ones with --data."
        )
    if not allow_delete:
        raise UserError(
            f"--out {old.folder}: this would delete {share}, which are not in {path}. Nothing was changed. "
            "Check that --data names all the documents, or pass --allow-delete."
        )


def _is_same(old: Generation, draft: Draft, manifest: dict[str, Any], faiss: bool) -> bool:
    has_documents = old.manifest["files"][old.path(index.DOCUMENTS).name] == draft.digest
    return (
        has_documents
        and old.manifest | manifest == old.manifest
        and faiss == (old.manifest["faiss_recall"] is not None)
    )


def _report_unrecorded_paths(manifest: dict[str, Any], has_query_encoder: bool) -> None:
    why = "as that path would reveal this machine's folders"
    if is_unrecorded(manifest["data"]):
        log.info("The index does not record where its documents are, %s. Give --data with each --update.", why)
    if is_unrecorded(manifest["run"] or manifest["pretrained"]):
        to_search = "" if has_query_encoder else ", and as --run to search"
        log.info("The index does not record where its model is, %s. Give it as MODEL to update%s.", why, to_search)


def _warn_of_truncation(tokens: Tokens, draft: Draft, rows: np.ndarray) -> None:
    """Warn about documents that will be truncated. This runs before encoding, which takes far longer."""
    lengths = np.concatenate([tokens.count(texts) for _, texts in draft.chunks(rows, "Counting tokens")])
    limit = tokens.recipe.max_length
    positions = tokens.recipe.positions
    if cut := int((lengths > limit).sum()):
        fix = "Split them into passages"
        if limit < positions:
            fix += f", or give --max-length {min(positions, lengths.max())}"
        log.warning(
            "%s of %s documents are cut at %d tokens, so %.0f%% of all tokens are embedded. %s.",
            f"{cut:,}",
            f"{len(lengths):,}",
            limit,
            np.floor(100 * np.minimum(lengths, limit).sum() / lengths.sum()),
            fix,
        )


def _validate(retriever: Retriever, val: Data | None, width: int, hybrid: bool) -> tuple[float | None, Any]:
    """Return the model's weight in hybrid search, and embeddings of real queries for measuring FAISS's recall."""
    run = retriever.run
    dataset = _labelled_queries(run, val) if run else None
    if run is None or dataset is None:
        if run and hybrid:
            log.info("Hybrid: the model and BM25 get equal weight. To tune the weight, give labelled queries as --val.")
        return 0.5 if hybrid else None, None
    model = retriever.model
    queries = queries_of(dataset)
    weight = None
    with run.inferring() as context:
        embeddings = model.encode([query.tokens for query in queries], "query", width)
        if hybrid:
            searcher = CorpusSearcher(dataset, context, retriever.task.settings.validation_documents, width)
            weight = searcher.best_weight(queries, searcher.dense(model, queries, FUSION_DEPTH))
            message = "Hybrid: the model gets weight %.1f and BM25 %.1f, best on %d queries."
            log.info(message, weight, 1 - weight, len(queries))
    return weight, embeddings if len(queries) >= 50 else None


def _labelled_queries(run: Run, val: Data | None) -> Dataset | None:
    """`val`, or else the run's validation data. Synthetic queries do not count: they quote, which favours BM25."""
    stored = run.manifest()["data"]
    if val is None:
        val = stored["val"] or stored["path"]
        is_all_synthetic = run.task.assets.get("queries", {}).get("made_up") == stored["examples"]["train"]
        if "val" not in stored["examples"] or (is_all_synthetic and not stored["val"]):
            return None
        if not os.path.exists(val):
            log.warning("The run's validation data, %s, is not available. To tune the index on it, give --val.", val)
            return None
    dataset = run.dataset(val, "val", skip_bad=stored["skip_bad"])
    return None if metric_prefix_of(dataset) else dataset
