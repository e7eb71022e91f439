"""Locates Whisper's text for each clip in a transcript, which has the right words but no times.

Both are compared as Latin letters without spaces, so that scripts, accents and compounds do not matter.
Costs are edit distances, in letters.
"""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from anyascii import anyascii
from num2words import num2words
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.labels import without_labels
from graftwork_audio.languages import UNSPACED

_WORD = re.compile(rf"[「『（《“]*[{UNSPACED}][^\w\s「『（《“]*|[^\s{UNSPACED}—]+—?|—")
_OPENING = re.compile(r"""[(\[«„“"'‘¿¡—–*#-]+""")
_SENTENCE_END = re.compile(r"""[.!?:…。！？؟।)\]][^\w.!?:…。！？؟।)\]]*$|[\n(\[]""")
_INSIDE_WORD = 10**6
_SENTENCE, _CLAUSE, _BETWEEN_WORDS = 0, 1, 3
"""The cost of a clip's edge at a sentence's end, at other punctuation, and between plain words."""
_ELSEWHERE, _SKIP = 3, 5
"""The cost of not continuing where the last clip ended, and of skipping whole sentences within a clip."""
_BEHIND, _AHEAD, _LOOKAHEAD = 600, 3000, 16
"""How many letters are searched before and after the last clip's end, and how many letters of the next clip help to
place this one's end."""
_EDGE = 6
_DISTINCTIVE = 20
"""Fewer letters than this are found by chance in any long text."""
_DIFFERENT, _UNRELATED, _WRONG_STRETCH = 0.3, 0.45, 9
"""Two limits on the share of wrong letters (unrelated sentences have over 0.55), and one on wrong letters in a row,
which is about two words."""


@dataclass(frozen=True)
class Match:
    stretches: list[tuple[int, int]]
    """Ranges of the transcript's letters. Between two of them lie sentences that were not said."""
    error: float


class Transcript:
    def __init__(self, text: str, language: str) -> None:
        text = without_labels(text)
        self._text, self._language = text, language
        self._offsets: dict[int, int] = {}
        """Maps the index of each word's first letter to its offset in the text, including any opening quotes."""
        parts, costs, count, gap_from, opening = [], [], 0, 0, None
        for word in _WORD.finditer(text):
            if not (letters := self._to_letters(word[0])):
                if opening is None and _is_opening_mark(word):
                    opening = word.start()
                continue
            self._offsets[count] = word.start() if opening is None else opening
            gap = text[gap_from : word.start() + len(word[0]) - len(word[0].lstrip("(["))]
            costs.append(_edge_cost(gap))
            parts.append(letters)
            count, opening = count + len(letters), None
            gap_from = word.start() + len(re.sub(r"(?<!\W)\W+$", "", word[0]))
        self._letters, self._offsets[count] = "".join(parts), len(text)
        self._edges = np.full(count + 1, _INSIDE_WORD, np.int32)
        self._edges[list(self._offsets)] = [_SENTENCE, *costs[1:], _SENTENCE][: len(self._offsets)]

    def has(self, heard: str) -> bool:
        said = self._to_letters(heard)
        return bool(said) and self._find(said, "", 0).error <= _UNRELATED

    def match(self, clips: Sequence[Clip]) -> list[tuple[int, int]]:
        """Set each clip's text from the transcript, or reject the clip. Returns the stretches that were found.

        The clips must be in order of time.
        """
        spelt, cursor = [self._to_letters(clip.heard) for clip in clips], 0
        found: list[list[tuple[int, int]]] = []
        for said, following in itertools.zip_longest(spelt, spelt[1:], fillvalue=""):
            if said and (match := self._find(said, following, cursor)).error <= _UNRELATED:
                found.append(match.stretches)
                cursor = match.stretches[-1][1]
            else:
                found.append([])
        for clip, said, stretches, before, after in zip(
            clips, spelt, found, [[], *found], [*found[1:], []], strict=False
        ):
            clip.text = " ".join(self._words(*stretch) for stretch in stretches)
            if not stretches:
                clip.doubt = "not in the transcript: nothing there is like what was heard"
                continue
            written, start, end = self._letters_in(stretches), stretches[0][0], stretches[-1][1]
            lost_before = start - before[-1][1] if before else None
            lost_after = after[0][0] - end if after else None
            if (
                Levenshtein.normalized_distance(said, written) > _DIFFERENT
                or _longest_wrong_stretch(said, written) >= _WRONG_STRETCH
                or self._is_uncertain_edge(start, lost_before, said[:_EDGE], written[:_EDGE])
                or self._is_uncertain_edge(end, lost_after, said[-_EDGE:], written[-_EDGE:])
            ):
                clip.doubt = "differs from the transcript: words are missing, added or changed"
        return [stretch for stretches in found for stretch in stretches]

    def _is_uncertain_edge(self, edge: int, lost: int | None, said: str, written: str) -> bool:
        """Whether a clip may hold other words at this edge. `lost` letters lie between it and its neighbour."""
        if lost == 0 or self._edges[edge] != _BETWEEN_WORDS:
            return False
        return 0 < (lost or 0) <= _DISTINCTIVE or Levenshtein.normalized_distance(said, written) > 0.5

    def unsaid(self, said: Sequence[tuple[int, int]]) -> Iterator[str]:
        """The passages of the transcript that none of the stretches in `said` covers."""
        reached = 0
        for start, end in [*sorted(said), (len(self._letters), 0)]:
            if start > reached:
                yield self._words(reached, start)
            reached = max(reached, end)

    def _find(self, said: str, following: str, cursor: int) -> Match:
        match = self._align(said, following, cursor, cursor)
        if match.error > _DIFFERENT and len(said) >= _DISTINCTIVE:
            far = fuzz.partial_ratio_alignment(said, self._letters, score_cutoff=60)
            if far and (other := self._align(said, following, cursor, far.dest_start)).error < match.error:
                return other
        return match

    def _align(self, said: str, following: str, cursor: int, around: int) -> Match:
        """The edit distance to the best run of whole words near `around`, in which sentences may be skipped."""
        reach = _AHEAD if len(said) >= _DISTINCTIVE else _BEHIND
        first = max(0, around - _BEHIND)
        written = np.frombuffer(self._letters[first : around + len(said) + reach].encode(), np.uint8)
        edges = self._edges[first : first + len(written) + 1]
        columns, sentences = np.arange(len(edges)), np.flatnonzero(edges == _SENTENCE)

        costs = np.empty((len(said) + 1, len(edges)), np.int32)  # [letters said, letters written]
        costs[0] = np.where(columns == cursor - first, 0, edges + _ELSEWHERE)
        costs[0] = np.minimum.accumulate(costs[0] - columns) + columns
        for row, letter in enumerate(said.encode(), start=1):
            current = costs[row - 1] + 1
            current[1:] = np.minimum(current[1:], costs[row - 1, :-1] + (written != letter))
            current[sentences] = np.minimum(current[sentences], np.minimum.accumulate(current[sentences]) + _SKIP)
            costs[row] = np.minimum.accumulate(current - columns) + columns

        def cost_of_end(column: int) -> tuple[int, bool, int]:
            # Whisper may lose a clip's last word. The next clip's beginning shows whether that is said there.
            ahead = self._letters[first + column : first + column + len(following[:_LOOKAHEAD])]
            mismatch = Levenshtein.distance(following[:_LOOKAHEAD], ahead, score_cutoff=_LOOKAHEAD // 3)
            return int(totals[column]) + mismatch, first + column <= cursor, abs(first + column - cursor)

        totals = costs[-1] + edges
        end = min(np.flatnonzero(totals <= totals.min() + _LOOKAHEAD // 2).tolist(), key=cost_of_end)
        path = _trace(costs, said.encode(), written.tobytes(), sentences.tolist(), end)
        while edges[path[0][0]] == _INSIDE_WORD and path[0][0]:  # the first letters of a word were not heard
            path[0] = (path[0][0] - 1, path[0][1])
        stretches = [(first + start, first + end) for start, end in path if end > start]
        is_whole = all(edge in self._offsets for stretch in stretches for edge in stretch)
        return Match(stretches, Levenshtein.normalized_distance(said, self._letters_in(stretches)) if is_whole else 1)

    def _letters_in(self, stretches: Sequence[tuple[int, int]]) -> str:
        return "".join(self._letters[start:end] for start, end in stretches)

    def _words(self, start: int, end: int) -> str:
        return " ".join(self._text[self._offsets[start] : self._offsets[end]].split())

    def _to_letters(self, text: str) -> str:
        def in_words(number: re.Match[str]) -> str:
            is_year = 1100 <= (value := int(number[0])) < 2000
            with suppress(
                NotImplementedError, OverflowError, KeyError, AttributeError, TypeError
            ):  # an unsupported language
                return str(num2words(value, lang=self._language, to="year" if is_year else "cardinal"))
            return number[0]

        spelt = anyascii(re.sub(r"\d{1,9}", in_words, "".join(filter(_is_not_symbol, text))))
        return re.sub(r"[^a-z0-9]", "", spelt.lower())


def _is_opening_mark(word: re.Match[str]) -> bool:
    """Whether this punctuation belongs to the word after it, as an opening quote does."""
    follows_space = not word.string[word.start() - 1 : word.start()].strip()
    is_attached = word.string[word.end() : word.end() + 1].strip() or word[0] == "«"
    return bool(follows_space and is_attached and _OPENING.fullmatch(word[0]))


def _edge_cost(gap: str) -> int:
    """The cost of starting or ending a clip at this gap between two words."""
    if _SENTENCE_END.search(gap):
        return _SENTENCE
    return _CLAUSE if re.search(r"[,;—–，、；،]", gap) else _BETWEEN_WORDS


def _is_not_symbol(character: str) -> bool:
    return unicodedata.category(character)[0] != "S"


def _trace(costs: np.ndarray, said: bytes, written: bytes, sentences: list[int], end: int) -> list[tuple[int, int]]:
    """Backtrack from column `end` of the last row. Returns the stretches of `written` on the cheapest path."""
    stretches, row, column = [], len(said), end
    while row:
        current = costs[row, column]
        if column and current == costs[row - 1, column - 1] + (said[row - 1] != written[column - 1]):
            row, column = row - 1, column - 1
        elif current == costs[row - 1, column] + 1:
            row -= 1
        elif current == costs[row, column - 1] + 1:
            column -= 1
        else:
            stretches.append((column, end))
            earlier = reversed(sentences[: bisect.bisect_left(sentences, column)])
            column = end = next(each for each in earlier if costs[row, each] + _SKIP <= current)
    while column and costs[0, column] == costs[0, column - 1] + 1:
        column -= 1
    return [(column, end), *reversed(stretches)]


def _longest_wrong_stretch(said: str, written: str) -> int:
    """The largest excess of wrong over right letters in any stretch. Wrong words share a few letters by chance."""
    lengths = (
        (1 if op.tag != "equal" else -1) * max(op.src_end - op.src_start, op.dest_end - op.dest_start)
        for op in Levenshtein.opcodes(said, written)
    )
    return max(itertools.accumulate(lengths, lambda total, length: max(total, 0) + length), default=0)
