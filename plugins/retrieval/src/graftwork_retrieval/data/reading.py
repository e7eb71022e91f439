"""Turning any layout into the same examples: (query, positive) pairs that refer to a side table of documents.

A query's list of negatives is stored with only one of its pairs. The pairs that share it have the same `listing`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import graftwork
from graftwork import Example, Source, UserError
from graftwork_retrieval.data.collections import NUL_IN_ID, key
from graftwork_retrieval.data.documents import Documents, Found
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Passage, SharedNegatives
from graftwork_retrieval.settings import EncoderSettings

if TYPE_CHECKING:
    from graftwork_retrieval.pretrained.tokens import Tokens

UNMATCHED = "unmatched"
"""The side table of judgments whose document is missing or irrelevant.

They are not trained on, but count in metrics.
"""

_MAX_FINGERPRINTED = 2_000_000
"""If a query's positives times its negatives exceed this, its pairs' fingerprints use a hash of the list of negatives.
"""


def read(
    source: Source, settings: EncoderSettings, tokens: Callable[[], Tokens | None] = lambda: None
) -> Iterator[Example]:
    """Read the examples of a dataset. `tokens` is called only if documents must be split into passages."""
    layouts = list(graftwork.components("retrieval_layout").values())
    data = DataFile(source, source.path, None, settings, layouts, tokens)
    layout = data.layout()
    corpus = None if layout.brings_corpus else data.companion("corpus", search=layout.uses_corpus)
    own_documents = list(layout.documents())
    pairs = _Pairs(source, has_corpus=bool(corpus or own_documents))
    if corpus:
        yield from pairs.documents.read(data, corpus, layout.rows())
    for row in layout.rows():
        yield from pairs.examples_of(row)
    for passage in own_documents:
        if "\0" in passage.id:
            source.reject(str(source.path), NUL_IN_ID)
        else:
            yield from pairs.documents.add(passage, str(source.path), used=False)
    pairs.report()


@dataclass
class _Listing:
    """A list of negatives, resolved to documents."""

    number: int
    found: Mapping[Found, float | None]
    """Each document, with its teacher score if there is one."""
    content: list[int] | int
    is_written: bool = False


class _Pairs:
    def __init__(self, source: Source, has_corpus: bool) -> None:
        self.source = source
        self.has_corpus = has_corpus
        self.documents = Documents()
        self._numbers = itertools.count()
        self._shared: dict[int, tuple[SharedNegatives, _Listing]] = {}
        self._missing: list[tuple[str, str]] = []
        self._without_positive = 0

    def examples_of(self, row: Judged) -> Iterator[Example]:
        _, listing = self._shared.get(id(row.negatives), (None, None))
        new = row.positives if listing else [*row.positives, *row.negatives]
        if "\0" in row.id or any("\0" in passage.id for passage in new):
            self.source.reject(row.place, NUL_IN_ID)
            return
        for passage in new:
            if passage.text is None and not self.has_corpus:
                raise UserError(
                    f"{row.place}: documents are named by id, and there is no corpus. Give task.corpus=FILE."
                )
            yield from self.documents.add(passage, row.place)
        if row.made_from:
            yield from self.documents.add(row.made_from, row.place, used=False)
        quoted = row.made_from and self.documents.find(row.made_from)
        positives = [(passage, self._find(passage, row)) for passage in row.positives]
        relevant = {found for _, found in positives if found}

        count = row.negatives.positives if isinstance(row.negatives, SharedNegatives) else len(relevant)
        if listing is None:
            listed = {found: passage.score for passage in row.negatives if (found := self._find(passage, row))}
            listing = self._list(listed, count)
            if isinstance(row.negatives, SharedNegatives):
                self._shared[id(row.negatives)] = row.negatives, listing
        if any(found in listing.found for found in relevant):
            listing = self._list({found: s for found, s in listing.found.items() if found not in relevant}, count)

        query = {"query": row.query, "query_id": row.id or f"{key(row.query) % 2**64:016x}", "prefix": row.prefix}
        for passage, found in positives:
            if found:
                for other in passage.alike:
                    yield from self.documents.add(other, row.place, used=False)
                scores = [] if listing.is_written or passage.score is None else list(listing.found.values())
                pair = {
                    "positive": found.key,
                    "grade": passage.grade,
                    "listing": listing.number,
                    "negatives": [] if listing.is_written else [negative.key for negative in listing.found],
                    "score": passage.score,
                    "negative_scores": scores,
                    "alike": [(self.documents.find(other) or found).key for other in passage.alike],
                    "similarity": row.similarity,
                    "made_from": (passage.text or "") if row.made_from else "",
                    "quoted": (quoted or found).key,
                }
                listing.is_written = True
                content: list[Any] = [row.query, row.prefix, found.text_hash, passage.grade, listing.content]
                if row.similarity is not None or (passage.score is not None and listing.found):
                    content += [row.similarity, passage.score, scores]
                # Synthetic queries are held out by passage. Otherwise, training would see the validation passages.
                group = passage.text if row.made_from else row.query
                yield Example(query | pair, row.place, row.split, group, content)

        unmatched = [passage for passage, found in positives if not found]
        if not row.positives:
            self._without_positive += 1
            unmatched = [passage for passage in row.negatives[:1] if passage.text is None and passage.grade <= 0]
        for passage in unmatched:
            values = query | {"document": passage.id, "grade": passage.grade}
            yield Example(values, row.place, f"{UNMATCHED}:{row.split or 'train'}", content=())

    def report(self) -> None:
        if self._missing:
            some = ", ".join(f'"{name}" ({place})' for place, name in self._missing[:3])
            self.source.warn(
                f"{len(self._missing):,} judgments name a missing or empty document, such as {some}. "
                "They are left out of training, and count as not found in the metrics."
            )
        if self._without_positive:
            self.source.warn(f"{self._without_positive:,} queries have no positive, and are not trained on.")

    def _find(self, passage: Passage, row: Judged) -> Found | None:
        found = self.documents.find(passage)
        if found is None:
            self._missing.append((row.place, passage.id))
        return found

    def _list(self, found: Mapping[Found, float | None], positives: int) -> _Listing:
        hashes = [document.text_hash for document in found]
        content = key(str(hashes)) if positives * len(hashes) > _MAX_FINGERPRINTED else hashes
        return _Listing(next(self._numbers), found, content)
