"""Each document once, whether it came in a corpus or inside a row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from graftwork import Example, UserError
from graftwork_retrieval.data.collections import CORPUS, key, read_texts
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Passage, SharedNegatives

Found = tuple[int, int]
"""A document is known by a hash of its id and text, and fingerprinted by a hash of its text."""


class Documents:
    def __init__(self) -> None:
        self._by_id: dict[str, Found] = {}
        self._by_text: dict[int, int] = {}
        self._names: set[int] = set()

    def find(self, passage: Passage) -> Found | None:
        if passage.text is None:
            return self._by_id.get(passage.id)
        content = key(passage.text)
        return self._by_text[content] or content, content

    def add(self, passage: Passage, place: str, used: bool = True) -> Iterator[Example]:
        """A passage that came with its text. Most have no id, and then cost one dict entry."""
        if passage.text is None or (content := key(passage.text)) in self._by_text:
            return
        named = bool(passage.id) and key(passage.id) not in self._names
        if named:
            self._names.add(key(passage.id))
        self._by_text[content] = key(passage.id, passage.text) if named else 0
        name = passage.id if named else f"{content % 2**64:016x}"
        values = {"id": name, "text": passage.text, "key": self._by_text[content] or content}
        yield Example(values, place, CORPUS, content=() if used else content)

    def read(self, data: DataFile, corpus: Path, rows: Iterable[Judged]) -> Iterator[Example]:
        """Stream a corpus, remembering only the documents that some row uses."""
        ids, texts = set(), set()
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
            identity, content = key(document.id, document.text), key(document.text)
            if document.id in ids:
                self._by_id[document.id] = identity, content
            if content in texts:
                self._by_text.setdefault(content, identity)
                self._names.add(key(document.id))
            # Used documents are fingerprinted through their examples, as in formats without a corpus.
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
