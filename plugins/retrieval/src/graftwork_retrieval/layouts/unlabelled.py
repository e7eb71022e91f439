"""Documents alone. The queries are made up: each is a few consecutive words of a passage, or of one beside it."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from graftwork import Record, UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.collections import CORPUS_NAMES, QUERY_NAMES, Text, data_files, key, split_of, words_of
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.passages import RECORD_SUFFIXES, documents_in, is_prose, read_passages

_TEXT = {"text", "contents", "content", "body", "document_text"}
_BARE = {"id", "_id", "title", "source", "url", *names.DOCUMENT_ID}
"""Beside these alone, a column `passage` or `document` is no half of a pair."""
_OF_LABELLED = {*names.QUERY, *names.QUERY_ID, *names.FIRST, *names.POSITIVE_LISTS, "positive", "pos", "queries"}
_WORDS = (7, 16)
_PER_PASSAGE = 8
_FROM_NEIGHBOUR = 0.7
"""Quotations are too easy to learn from. Words from beside a passage are about its matter, and are not in it."""
_LONGEST_WORD = 40
"""Characters. Beyond that, the script has no spaces, and three characters count as a word."""


class Unlabelled(Layout):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        if data.header or data.settings.queries or data.columns.keys() - {"id", "title", "text"}:
            return False
        if data.path.is_dir() and not data.source.is_sharded(data.path):
            return _holds_documents_only(data)
        if is_prose(data.path) or "text" in data.columns:
            return True
        if data.arrays or data.json.keys() & {"data", "queries"}:
            return False
        if data.path.suffix == ".txt" and data.path.stem.lower() in CORPUS_NAMES:
            return True
        try:
            columns = set(next(iter(data.records), Record({})))
        except UserError:
            return False
        has_text = columns & _TEXT or columns - _BARE in ({"passage"}, {"document"})
        return bool(has_text) and not columns & _OF_LABELLED

    @functools.cached_property
    def _passages(self) -> list[Text]:
        data = self.data
        tokens = data.tokens()
        if tokens is None:
            data.source.note("No model is loaded, so documents are cut by words. Training cuts them by its tokens.")
        found = read_passages(data.source, tokens, columns=data.columns, extra=data.extra("document_extra"))
        return [passage for passage in found if passage.text]

    def documents(self) -> Iterator[Passage]:
        return (Passage(passage.text, passage.id) for passage in self._passages)

    def rows(self) -> Iterator[Judged]:
        data, passages = self.data, self._passages
        # By their hashes: a sample of a large collection that is unrelated to its order, and survives an edit.
        first = {passage.text: number for number, passage in reversed(list(enumerate(passages)))}
        numbers = sorted(first.values(), key=lambda number: key(passages[number].text))
        if len(numbers) < 2 and not data.source.problems:
            raise UserError(f"--data {data.path}: a search needs at least two passages to tell apart. Add documents.")
        count = min(data.settings.made_up_queries, _PER_PASSAGE * len(numbers))
        hint = "" if data.path.is_dir() else " If a column holds real ones, name it with task.columns.query=NAME."
        data.source.note(f"{data.path}: {len(passages):,} passages and no queries, so {count:,} are made up.{hint}")
        for turn, number in itertools.islice(itertools.product(range(_PER_PASSAGE), numbers), count):
            passage = passages[number]
            draw = random.Random(key(passage.text, str(turn)))
            beside = [other for other in passages[max(0, number - 1) : number + 2] if _go_together(passage, other)]
            origin = draw.choice(beside) if beside and draw.random() < _FROM_NEIGHBOUR else passage
            query = _span(origin.text.removeprefix(origin.title).strip() or origin.text, draw)
            positive, quoted = (Passage(each.text, each.id) for each in (passage, origin))
            yield Judged(query, passage.place, data.split, positives=[positive], made_from=quoted)


def _go_together(passage: Text, other: Text) -> bool:
    return other is not passage and (other.place, other.title) == (passage.place, passage.title)


def _span(text: str, draw: random.Random) -> str:
    words: Sequence[str] = text.split()
    length, joint = draw.randint(*_WORDS), " "
    if len(text) > _LONGEST_WORD * len(words):
        words, length, joint = text, 3 * length, ""
    start = draw.randint(0, max(0, len(words) - length))
    return joint.join(words[start : start + length]).strip() or text


def _holds_documents_only(data: DataFile) -> bool:
    """`test.txt` is a split beside `train.txt`, and a document among others."""
    top = data.path
    inner = [entry for entry in top.iterdir() if entry.is_dir()]
    if any(entry.name.lower() == "qrels" or data.source.is_sharded(entry) for entry in inner):
        return False
    files = [*data_files(top), *(file for entry in inner if entry.name == "data" for file in data_files(entry))]
    labelled = [file for file in files if split_of(file) or {"qrels", "triples", *QUERY_NAMES} & {*words_of(file)}]
    if any(file.suffix not in (".txt", "") or {"qrels", "triples"} & {*words_of(file)} for file in labelled):
        return False
    documents = [path for path in documents_in(top) if path not in labelled]
    if labelled:
        return any(map(is_prose, documents)) or len(documents) > len(labelled)
    tables = [file for file in files if file.suffix in RECORD_SUFFIXES]
    return bool(documents) or not tables or any(_is_corpus(data, table) for table in tables)


def _is_corpus(data: DataFile, path: Path) -> bool:
    named = path.name.lower().partition(".")[0] in CORPUS_NAMES
    return named or Unlabelled.recognises(DataFile(data.source, path, None, data.settings, data.layouts))
