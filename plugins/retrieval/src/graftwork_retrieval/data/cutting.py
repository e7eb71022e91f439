"""Splitting sections into passages that fit the model: between paragraphs if possible, then sentences, then words."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from graftwork_retrieval.data.conversion import Section

if TYPE_CHECKING:
    from graftwork_retrieval.pretrained.tokens import Tokens

LONGEST = 512
"""The most tokens in a passage, even if the model could take more. A hit should be short enough to read."""
_WORDS = 200
"""The most words in a passage, if there is no tokenizer."""
_WRAPPED = re.compile(r"(?<=[^\n])\n(?![\n\t|>]| {4}| *([-*+•]|\d+[.)]) )")
"""A line break inside a paragraph, which is no better a place to split than any other space."""
_TABLE = re.compile(r"^(\|.*\n)(?:\|.*(?:\n|\Z))++", re.MULTILINE)
"""A Markdown table. The group is its header line."""


class Cutter:
    def __init__(self, tokens: Tokens | None) -> None:
        """Lengths are counted in `tokens`, or in words if that is `None`."""
        self._tokens = tokens
        self._splitters = dict[int, Any]()
        self._limit = min(tokens.recipe.max_length, LONGEST) if tokens else _WORDS

    def passages(self, sections: Sequence[Section]) -> Iterator[tuple[Section, str, str]]:
        """Yield each passage's section, title and text.

        Title and text fit together with the prefix and special tokens.
        """
        titles = [self._title(section.headings) if section.text.strip() else () for section in sections]
        in_a_title = {heading for title in titles for heading in title}
        for section, headings in zip(sections, titles, strict=True):
            # A heading that is in no passage's title goes into the text, so that it is not lost.
            lost_heading = [heading for heading in section.headings[-1:] if heading not in in_a_title]
            in_a_title.update(lost_heading)
            title = " > ".join(headings)
            lines = "\n\n".join([*lost_heading, section.text]).replace("\xa0", " ").split("\n")
            for text in self._cut("\n".join(map(str.rstrip, lines)).strip(), title):
                yield section, title, text

    def _title(self, headings: tuple[str, ...]) -> tuple[str, ...]:
        """Drop outer headings until the title takes at most a third of a passage."""
        while headings and self._count(" > ".join(headings)) > self._limit // 3:
            headings = headings[1:]
        return headings

    def _count(self, text: str) -> int:
        return int(self._tokens.count([text])[0]) if self._tokens else len(text.split())

    def _cut(self, text: str, title: str) -> list[str]:
        if len(text) < 8 * self._limit and self._count(f"{title} {text}") <= self._limit:
            return [text] if text else []
        # When a table is split, each part repeats the header, provided that this leaves most of the room for rows.
        tables = [table for table in _TABLE.finditer(text) if self._count(table[1]) <= self._limit // 4]
        headers = {table[1]: self._count(f"{title} {table[1]}") for table in tables}
        # Two tokens are spare, because joined texts may tokenize differently. The size is rounded to a multiple of 4 so
        # that few splitters are needed: each one copies the tokenizer.
        room = max(1, (self._limit - max(headers.values(), default=self._count(title)) - 2) // 4 * 4)
        if room not in self._splitters:
            self._splitters[room] = self._splitter(room)
        chunks = self._splitters[room].chunk_indices(_WRAPPED.sub(" ", text))
        passages = []
        starts = [table.end(1) for table in tables]
        for start, chunk in chunks:
            before = bisect.bisect_right(starts, start)
            header = tables[before - 1][1] if before and start < tables[before - 1].end() else ""
            passages.append(header + text[start : start + len(chunk)])
        return passages

    def _splitter(self, room: int) -> Any:
        from semantic_text_splitter import TextSplitter

        if not self._tokens or not self._tokens.tokenizer.is_fast:
            overhead = self._count("")
            return TextSplitter.from_callback(lambda text: max(0, self._count(text) - overhead), room)
        backend = self._tokens.tokenizer.backend_tokenizer
        backend.no_truncation()  # safe, because transformers sets both again in each call
        backend.no_padding()
        return TextSplitter.from_huggingface_tokenizer(backend, room)
