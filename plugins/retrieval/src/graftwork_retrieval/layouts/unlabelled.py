"""Documents without queries. Each synthetic query is a few consecutive words of a passage or of its neighbour."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from graftwork import Source, UserError
from graftwork_retrieval.data import names, selection
from graftwork_retrieval.data.collections import CORPUS_NAMES, Text, key
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.folders import SilentSource, entries, files_in, first_name, may_be_data, split_of
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.data.selection import is_prose

_TEXT_COLUMNS = {"text", "contents", "content", "body", "document_text"}
_METADATA_COLUMNS = {"id", "_id", "title", "source", "url", *names.DOCUMENT_ID}
"""If a table has only these other columns, its `passage` or `document` column is not half of a pair."""
_LABELLED_COLUMNS = {*names.QUERY, *names.QUERY_ID, *names.FIRST, *names.POSITIVE_LISTS, "positive", "pos", "queries"}
_ROWS_TO_TRY = 20
_WORDS = (7, 16)
_PER_PASSAGE = 8
_FROM_NEIGHBOUR = 0.7
"""The share of queries taken from a neighbouring passage. They are on topic, and harder than direct quotations."""
_LONGEST_WORD = 40
"""If words average more characters than this, the script has no spaces, and three characters count as a word."""


class Unlabelled(Layout):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        if data.header or data.settings.queries or data.columns.keys() - {"id", "title", "text"}:
            return False
        is_own_folder = data.path.is_dir() and data.path == data.source.path
        if is_own_folder and (not data.source.is_sharded(data.path) or selection.documents_in(data.source)):
            return _holds_documents_only(data)
        if is_prose(data.path) or "text" in data.columns:
            return True
        if data.arrays or data.json.keys() & {"data", "queries"}:
            return False
        if data.path.suffix == ".txt" and data.path.stem.lower() in CORPUS_NAMES:
            return True
        try:
            columns = set(data.first_record())
        except UserError:
            return False
        has_text = columns & _TEXT_COLUMNS or columns - _METADATA_COLUMNS in ({"passage"}, {"document"})
        return bool(has_text) and not columns & _LABELLED_COLUMNS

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
        data = self.data
        passages = self._passages
        # Sort by hash, so that the sample of a large collection does not depend on its order, and survives edits.
        first = {passage.text: number for number, passage in reversed(list(enumerate(passages)))}
        numbers = sorted(first.values(), key=lambda number: key(passages[number].text))
        if len(numbers) < 2 and not data.source.problems:
            raise UserError(f"--data {data.path}: a search needs at least two passages to tell apart. Add documents.")
        count = min(data.settings.made_up_queries, _PER_PASSAGE * len(numbers))
        hint = "" if data.path.is_dir() else " If a column holds real ones, name it with task.columns.query=NAME."
        data.note(f"{len(passages):,} passages and no queries, so {count:,} synthetic queries are created.{hint}")
        for turn, number in itertools.islice(itertools.product(range(_PER_PASSAGE), numbers), count):
            passage = passages[number]
            rng = random.Random(key(passage.text, str(turn)))
            neighbours = [
                other for other in passages[max(0, number - 1) : number + 2] if _are_neighbours(passage, other)
            ]
            origin = rng.choice(neighbours) if neighbours and rng.random() < _FROM_NEIGHBOUR else passage
            query = span_of(origin.text.removeprefix(origin.title).strip() or origin.text, rng)
            positive, quoted = (Passage(each.text, each.id) for each in (passage, origin))
            yield Judged(query, passage.place, data.split, positives=[positive], made_from=quoted)


def _are_neighbours(passage: Text, other: Text) -> bool:
    return other is not passage and (other.place, other.title) == (passage.place, passage.title)


def span_of(text: str, rng: random.Random) -> str:
    words: Sequence[str] = text.split()
    length = rng.randint(*_WORDS)
    separator = " "
    if len(text) > _LONGEST_WORD * len(words):
        words = text
        length = 3 * length
        separator = ""
    start = rng.randint(0, max(0, len(words) - length))
    return separator.join(words[start : start + length]).strip() or text


def _holds_documents_only(data: DataFile) -> bool:
    """Whether a folder holds only documents, and no labelled data.

    If it has no documents, file names decide. If it has some, a file must really hold pairs to count as labelled data.
    """
    source = data.source
    top = data.path
    files = files_in(source)
    near = [file for file in files if may_be_data(file) and _is_where_datasets_are(file.relative_to(top))]
    splits = {file: split for file in near if (split := selection.split_in(file, top))}
    has_judgments = any(selection.JUDGMENT_WORDS & selection.words_in(file, top) for file in near)
    has_corpus = bool(data.settings.corpus) or any(selection.is_named_as_corpus(file, top) for file in files)
    tables = [file for file in files if file.suffix.lower() in selection.RECORD_SUFFIXES]

    documents = selection.documents_in(source)
    lists = [file for file in splits if file.suffix in (".txt", "")]
    # `test.txt` is a split beside `train.txt`, and a document among others.
    has_documents = any(map(is_prose, documents)) or len(documents) > len(lists)
    if has_documents or any(_is_extra_table_of_documents(data, table) for table in tables):
        if has_judgments and has_corpus:
            return False
        any_split_counts = has_corpus or source.options is not None  # `evaluate` needs no training split
        wanted = [file for file, split in splits.items() if any_split_counts or split == "train"]
        return not any(_holds_pairs(data, file) for file in wanted if file not in lists)

    if has_judgments or any(first_name(entry) == "queries" for entry in entries(source, top)):
        return False
    may_be_settings = [file for file in splits if file.suffix == ".json" and not Source.split_named(file.stem)]
    if any(file not in may_be_settings or _holds_pairs(data, file) for file in splits):
        return False
    return has_corpus or not tables


def _is_where_datasets_are(path: Path) -> bool:
    """Whether a file is at the top, or in a subfolder that `Folder` reads, such as `qrels/` or `train/`."""
    folders = path.parts[:-1]
    return all(name.lower() in ("qrels", "data", "default") or split_of(Path(name)) for name in folders)


def _is_extra_table_of_documents(data: DataFile, path: Path) -> bool:
    if selection.has_dataset_name(path, data.path) or selection.is_named_as_corpus(path, data.path):
        return False
    return Unlabelled.recognises(_silent_file(data, path))


def _holds_pairs(data: DataFile, path: Path) -> bool:
    try:
        trial = _silent_file(data, path)
        layout = trial.layout()
        if isinstance(layout, Unlabelled):
            return False
        return any(row.positives for row in itertools.islice(layout.rows(), _ROWS_TO_TRY)) and _has_header(trial)
    except UserError:
        return False


def _has_header(data: DataFile) -> bool:
    """Whether a file has a header or is named as a split. Otherwise, any two columns of words would pass for pairs."""
    return bool(Source.split_named(first_name(data.path))) or data.records.has_header


def _silent_file(data: DataFile, path: Path) -> DataFile:
    source = SilentSource(data.source.path, data.source.options, follow_links=data.source.follow_links)
    return DataFile(source, path, None, data.settings, data.layouts)
