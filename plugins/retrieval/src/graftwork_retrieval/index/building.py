"""Encoding a corpus into an index, in a work folder that an interrupted build continues from."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import logging
import os
import shutil
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from graftwork import Run, Source, UserError, atomic, track, writing
from graftwork_retrieval import index
from graftwork_retrieval.data.cells import Extra
from graftwork_retrieval.data.collections import CORPUS_NAMES, Text, find_named, read_texts
from graftwork_retrieval.evaluation import Trial, queries_of
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.searching import Index
from graftwork_retrieval.ranking import FUSION_DEPTH, Bm25
from graftwork_retrieval.task import Retrieval, open_run
from graftwork_retrieval.tokens import Tokens

log = logging.getLogger("graftwork")

PathLike = str | os.PathLike[str]
Data = Any
"""A path, or whatever else `graftwork.train` takes: a list, a DataFrame, a Dataset."""
_CHUNK = 256
"""Documents encoded and saved at a time: the most that an interruption loses."""


def build_index(
    run: PathLike,
    data: Data,
    out: PathLike,
    *,
    dimensions: int | None = None,
    hybrid: bool = False,
    val: Data | None = None,
    faiss: bool = False,
    max_length: int | None = None,
    header: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    checkpoint: str | int = "best",
    device: str = "auto",
    precision: str = "auto",
) -> Index:
    """Index the documents of `data`: a file, a folder with a corpus, or a list, DataFrame or Dataset of them.

    With `hybrid`, BM25 is stored too, at the weight that is best on `val`: by default the run's own validation data.
    Documents are cut at `max_length` tokens, by default as in training. `header` states a bare list's columns.
    """
    out, source = Path(os.path.abspath(out)), Source(data)
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"--out {out}: it exists, and nothing is overwritten. Name a new folder.")
    if faiss:
        neighbours.import_faiss()
    corpus = source.path
    if corpus.is_dir():
        corpus = find_named(source, corpus, CORPUS_NAMES) or corpus
        if corpus.is_dir() and not source.is_sharded(corpus):
            raise UserError(f"--data {data}: the folder holds no corpus.jsonl. Name the file of documents.")
    loaded, task = open_run(Path(run), checkpoint, device, precision)
    tokens = copy.copy(task.tokens["document"])
    if max_length:
        tokens.recipe = tokens.recipe.with_length(max_length, "--max-length")
    length = tokens.recipe.max_length
    roles = dict(columns or {})
    extra = Extra(roles.pop("extra", task.settings.columns.get("document_extra")), "columns.extra")
    documents = read_texts(source, corpus, columns=roles, extra=extra, header=header)
    model: Any = loaded.model
    width = task.embed(model, [], "document", dimensions).shape[1]
    if dimensions and width not in (model.width, *task.settings.matryoshka):
        log.warning("The run was not trained for %d dimensions (task.matryoshka), so search will be worse.", width)

    work = out.with_name(f".{out.name}.building")
    with writing(out):
        (work / "index").mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(work / "lock", timeout=0):
                try:
                    count, digest = _copy_documents(source, documents, work)
                    _say_what_is_cut(tokens, work / "index", count)
                    weight, queries = (
                        _validate(loaded, task, val, width, hybrid)
                        if hybrid or val is not None or faiss
                        else (None, None)
                    )
                except UserError:
                    if not (work / "key").exists():
                        shutil.rmtree(work, ignore_errors=True)
                    raise
                _encode(loaded, task, tokens, work, [loaded.identity, digest, width, length], count, width)
                manifest = {
                    "format_version": index.FORMAT_VERSION,
                    "run": {"path": os.path.abspath(run), "relative": os.path.relpath(run, out), "step": loaded.step},
                    "model": loaded.identity,
                    "documents": count,
                    "dimensions": width,
                    "max_length": length,
                    "hybrid_weight": weight,
                }
                finish(work / "index", manifest, faiss, queries)
                with atomic(out) as partial:
                    (work / "index").rename(partial)
        except filelock.Timeout:
            raise UserError(f"--out {out}: another process is building this index. Wait for it.") from None
    shutil.rmtree(work, ignore_errors=True)
    return Index(out, run=run, device=device)


def _copy_documents(source: Source, documents: Iterator[Text], work: Path) -> tuple[int, str]:
    corpus, offsets, digest, empty = source.path, array("q"), hashlib.sha256(), 0
    with (work / "index" / index.DOCUMENTS).open("wb") as file:
        for document in track(documents, "Reading"):
            empty += not document.text
            if document.text:
                offsets.append(file.tell())
                line = json.dumps({"id": document.id, "text": document.text}, ensure_ascii=False).encode() + b"\n"
                file.write(line)
                digest.update(line)
    source.raise_problems()
    if not offsets:
        raise UserError(f"{corpus}:1: the corpus is empty: no row has a text. Check that it is the right file.")
    if empty:
        log.warning("%s: %d documents have no text, and are left out.", corpus, empty)
    np.array(offsets, "<i8").tofile(work / "index" / index.OFFSETS)
    return len(offsets), digest.hexdigest()


def _texts(folder: Path, start: int = 0) -> Iterator[str]:
    with (folder / index.DOCUMENTS).open("rb") as file:
        for line in itertools.islice(file, start, None):
            yield json.loads(line)["text"]


def _say_what_is_cut(tokens: Tokens, folder: Path, count: int) -> None:
    """Before the encoding, which takes far longer."""
    texts, starts = _texts(folder), range(0, count, _CHUNK)
    chunks = (list(itertools.islice(texts, _CHUNK)) for _ in track(starts, "Counting tokens", len(starts)))
    lengths = np.concatenate([tokens.count(chunk) for chunk in chunks])
    limit, most = tokens.recipe.max_length, tokens.recipe.positions
    if cut := int((lengths > limit).sum()):
        fix = "Split them into passages"
        if limit < most:
            fix += f", or give --max-length {min(most, lengths.max())}"
        log.warning(
            "%s of %s documents are cut at %d tokens, so %.0f%% of all tokens are embedded. %s.",
            f"{cut:,}",
            f"{count:,}",
            limit,
            np.floor(100 * np.minimum(lengths, limit).sum() / lengths.sum()),
            fix,
        )


def _validate(run: Run, task: Retrieval, val: Data | None, width: int, hybrid: bool) -> tuple[float | None, Any]:
    """The hybrid's weight, and real queries on which to measure FAISS."""
    stored = run.manifest()["data"]
    data = (stored["val"] or stored["path"]) if val is None else val
    if val is None and not (os.path.exists(data) and "val" in stored["examples"]):
        if hybrid:
            log.warning("The run has no validation data at hand, so the model and BM25 get equal weight. Give --val.")
        return 0.5 if hybrid else None, None
    dataset = run.dataset(data, "val", skip_bad=stored["skip_bad"])
    model: Any = run.model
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


def _encode(run: Run, task: Retrieval, tokens: Tokens, work: Path, key: list[Any], count: int, width: int) -> None:
    """`key` holds what the vectors depend on; the file `key` adds how many of them are safely on disk."""
    try:
        *known, done = json.loads((work / "key").read_text())
    except (OSError, ValueError):
        known, done = [], 0
    path = work / "index" / index.VECTORS
    model: Any = run.model
    done = done if known == key and path.exists() and path.stat().st_size >= 4 * width * done else 0
    if done:
        log.info("Continuing after %s of %s documents.", f"{done:,}", f"{count:,}")
    texts, starts = _texts(work / "index", done), range(done, count, _CHUNK)
    with path.open("ab") as file, run.inferring():
        (work / "key").write_text(json.dumps([*key, done]))
        file.truncate(4 * width * done)
        for start in track(starts, "Encoding", len(starts)):
            chunk = list(itertools.islice(texts, _CHUNK))
            file.write(task.embed(model, chunk, "document", width, tokens).cpu().numpy().astype("<f4").tobytes())
            file.flush()
            os.fsync(file.fileno())
            with atomic(work / "key") as partial:
                partial.write_text(json.dumps([*key, start + len(chunk)]))


def finish(folder: Path, manifest: dict[str, Any], faiss: bool, queries: Any) -> None:
    """Add BM25, FAISS and the manifest to a folder of documents and their vectors."""
    shutil.rmtree(folder / index.BM25, ignore_errors=True)  # from an interrupted build with other flags
    (folder / index.FAISS).unlink(missing_ok=True)
    if manifest["hybrid_weight"] is not None:
        Bm25.of(_texts(folder)).index.save(folder / index.BM25, show_progress=False)
    recall = None
    if faiss:
        vectors = np.memmap(folder / index.VECTORS, "<f4", "c", shape=(manifest["documents"], manifest["dimensions"]))
        built, recall = neighbours.build_faiss(vectors, queries)
        neighbours.import_faiss().write_index(built, str(folder / index.FAISS))
        asked = "documents as queries" if queries is None else "validation queries"
        log.info(
            "FAISS: recall@10 is %.3f against exact search (%s), probing %d of %d lists.",
            recall,
            asked,
            built.nprobe,
            built.nlist,
        )
    manifest = manifest | {"faiss_recall": recall, "files": index.checksums(folder)}
    (folder / index.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
