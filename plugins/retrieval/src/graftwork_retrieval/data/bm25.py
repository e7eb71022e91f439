"""BM25 keyword search, with word splitting that works in any script."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from icu4py.breakers import WordBreaker

from graftwork import UserError

_INVISIBLE = re.compile(r"[\xad\u200c-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]|(?<=i)\u0307")
"""Soft hyphens, joiners and direction marks, and the dot that is left over when Turkish İ is folded."""
_INNER_PUNCTUATION = re.compile(r"['\u2018\u2019.,:;\ud800-\udfff]")
"""Replaced by spaces. ICU would keep `Ana's` and `os.path` as single words, and it rejects lone surrogates."""
_WORD_CHARACTER = re.compile(r"\w")


def split_words(text: str) -> list[str]:
    """The words of a text in any script, after Unicode normalisation and case folding."""
    folded = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text).casefold())
    spaced = _INNER_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", folded))  # folding may decompose a letter
    return list(filter(_WORD_CHARACTER.search, WordBreaker(spaced, "und")))


def split_words_by_regex(text: str) -> list[str]:
    """The word splitting of indexes in formats 1 and 2. Their queries must be split in the same way."""
    return re.findall(r"\w+", text.lower())


class Bm25:
    """A BM25 index. It uses no stemming or stop words, so that it works in any language."""

    def __init__(self, index: Any, split: Callable[[str], list[str]] = split_words) -> None:
        self.index = index
        self._split = split

    @classmethod
    def of(cls, texts: Iterable[str]) -> Bm25:
        import bm25s

        vocabulary: dict[str, int] = {}
        ids = [[vocabulary.setdefault(word, len(vocabulary)) for word in split_words(text)] for text in texts]
        if not vocabulary:
            raise UserError("The corpus holds no word, so BM25 cannot index it. Check that it is the right file.")
        index = bm25s.BM25(k1=1.2, b=0.75)
        index.index((ids, vocabulary), show_progress=False)
        return cls(index)

    def search(self, queries: Sequence[str], depth: int, among: np.ndarray | None = None) -> list[dict[int, float]]:
        """Rank the documents that share a word with each query. `among` restricts the search to those rows."""
        rankings: list[dict[int, float]] = []
        for query in queries:
            scores = torch.from_numpy(self._scores(query)[slice(None) if among is None else among])
            values, places = scores.topk(min(depth, int((scores > 0).sum())))
            rows = places.numpy() if among is None else among[places.numpy()]
            rankings.append(dict(zip(rows.tolist(), values.tolist(), strict=True)))
        return rankings

    def _scores(self, query: str) -> np.ndarray:
        """Score every document. bm25s's own scoring would read a word's column again each time the query repeats it."""
        matrix = self.index.scores
        scores = np.zeros(matrix["num_docs"], np.float32)
        for column, repeats in Counter(self.index.get_tokens_ids(self._split(query))).items():
            entries = slice(matrix["indptr"][column], matrix["indptr"][column + 1])
            np.add.at(scores, matrix["indices"][entries], repeats * matrix["data"][entries])
        return scores
