"""Collecting each document once, whether it comes from a corpus or from inside a row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from graftwork import Example, UserError
from graftwork_retrieval.data.collections import CORPUS, key, read_texts
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Passage, SharedNegatives


class Found(NamedTuple):
    key: int
    """A hash of the document's id and text, by which examples refer to it."""
    text_hash: int
    """What the dataset's fingerprint uses, so that it does not depend on ids."""


class Documents:
    def __init__(self) -> None:
        self._by_id: dict[str, Found] = {}
        self._by_text: dict[int, int] = {}
        self._names: set[int] = set()

    def find(self, passage: Passage) -> Found | None:
        if passage.text is None:
            return self._by_id.get(passage.id)
        text_hash = key(passage.text)
        return Found(self._by_text[text_hash] or text_hash, text_hash)

    def add(self, passage: Passage, place: str, used: bool = True) -> Iterator[Example]:
        """Yield a corpus example for a passage whose text is new. Most have no id, and cost only one dict entry."""
        if passage.text is None or (content := key(passage.text)) in self._by_text:
            return
        keeps_id = bool(passage.id) and key(passage.id) not in self._names
        if keeps_id:
            self._names.add(key(passage.id))
        self._by_text[content] = key(passage.id, passage.text) if keeps_id else 0
        name = passage.id if keeps_id else f"{content % 2**64:016x}"
        values = {"id": name, "text": passage.text, "key": self._by_text[content] or content}
        yield Example(values, place, CORPUS, content=() if used else content)

    def read(self, data: DataFile, corpus: Path, rows: Iterable[Judged]) -> Iterator[Example]:
        """Stream a corpus, remembering only the documents that some row uses."""
        ids = set()
        texts = set()
        for passage in _passages(rows):
            if passage.text is None:
                ids.add(passage.id)
            else:
                texts.add(key(passage.text))
        count = 0
        for document in read_texts(data.source, corpus, by_id=bool(ids), extra=data.extra("document_extra")):
            if not document.text:
                continue
            count += 1
            identity = key(document.id, document.text)
            content = key(document.text)
            if document.id in ids:
                self._by_id[document.id] = Found(identity, content)
            if content in texts:
                self._by_text.setdefault(content, identity)
                self._names.add(key(document.id))
            # A document that a row uses enters the fingerprint through that row, as in formats without a corpus.
            used = document.id in ids or content in texts
            values = {"id": document.id, "text": document.text, "key": identity}
            yield Example(values, document.place, CORPUS, content=() if used else content)
        if not count and not data.source.problems:
            raise UserError(f"{corpus}:1: the corpus is empty: no row has a text. Check that it is the right file.")


def _passages(rows: Iterable[Judged]) -> Iterator[Passage]:
    shared: dict[int, SharedNegatives] = {}
    for row in rows:
        yield from row.positives
        if id(row.negatives) not in shared:
            yield from row.negatives
        if isinstance(row.negatives, SharedNegatives):
            shared[id(row.negatives)] = row.negatives
