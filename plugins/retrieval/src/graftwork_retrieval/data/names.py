"""The usual names of columns."""

from __future__ import annotations

import re
from collections.abc import Iterable

from graftwork import Record

QUERY = ["query", "question", "anchor", "query_text"]
POSITIVE = ["positive", "pos", "passage", "document", "answer", "context", "positives", "positive_passage"]
POSITIVE_LISTS = ["positive_ctxs", "positive_passages", "positive_document_ids"]
FIRST = ["sentence1", "sentence_1", "sentence_a", "text1", "text_1"]
SECOND = ["sentence2", "sentence_2", "sentence_b", "text2", "text_2"]
TEXTS = [*QUERY, *POSITIVE, *POSITIVE_LISTS, *FIRST, *SECOND, "negative", "neg"]

QUERY_ID = ["query_id", "qid", "queryid"]
DOCUMENT_ID = ["corpus_id", "doc_id", "docid", "document_id", "pid", "passage_id"]
POSITIVE_ID = [f"{word}_{ending}" for word in ("positive", "pos") for ending in ("id", "ids", "pid", "pids", "doc_id")]
IDS = [*QUERY_ID, *DOCUMENT_ID, *POSITIVE_ID]
GRADE = ["score", "relevance", "grade", "label", "rel"]

EXTRAS = ("query_extra", "document_extra")
"""Roles of `task.columns` that name a field to append to the text."""
TEACHER = "teacher"
SKIPPED = "skipped_"
"""The prefix for the names of columns that `task.header` skips."""
HEADER_HINT = (
    "If the file has no header, state its columns in their order with task.header=…, "
    "from query, positive, negative, grade, query_id, and - for one to skip."
)


normalise = Record.normalise


def is_negative(name: str) -> bool:
    return bool(re.fullmatch(r"(hard_?)?(neg|negatives?)(_?(ctxs|passages?|document_ids|\d+))?", name))


def is_negative_id(name: str) -> bool:
    return bool(re.fullmatch(r"(hard_?)?(neg|negative)(_?\d+)?_(doc_id|p?ids?)(_?\d+)?", name))


def says_id(name: str) -> bool:
    return name in IDS or is_negative_id(name) or name.endswith("_ids")


def skipped(columns: Iterable[str]) -> list[str]:
    """The columns that `task.header` skips with `-`."""
    return [name for name in columns if name.startswith(SKIPPED)]
