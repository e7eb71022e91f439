"""Speakers' names at the start of a line, as interviews, meeting tools and diarisers write them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_NUMBERED = re.compile(r"\s*[\[(](speaker[ _]?(?:\d+|\?))[\])]:?\s*", re.IGNORECASE)
_NAMED = re.compile(r"\s*(?:>> ?|- ?)?\[?([^\W\d_][\w.'’-]*(?: [\w.'’()/-]+){0,3})\]?[:：](?:\s+|$)")


def split_labels(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Each line's speaker, or "", and the rest of it.

    "Listen: it is late" is speech. So a name before a colon is a label only if it is in capitals, or repeats, or
    if most lines begin in this way.
    """
    candidates = [_NAMED.match(line) for line in lines]
    counts = Counter(found[1] for found in candidates if found and _looks_like_a_name(found[1]))
    are_usual = counts.total() > max(1, len(lines) / 2)
    split = []
    for line, found in zip(lines, candidates, strict=True):
        is_label = found and found[1] in counts and (are_usual or found[1].isupper() or counts[found[1]] > 1)
        label = _NUMBERED.match(line) or (found if is_label else None)
        split.append((label[1], line[label.end() :]) if label else ("", line))
    return split


def without_labels(transcript: str) -> str:
    paragraphs = [line for line in transcript.splitlines() if line.strip()]
    return "\n".join(said for _, said in split_labels(paragraphs))


def _looks_like_a_name(words: str) -> bool:
    """Neither the first nor the last word starts in lower case, unlike in "He said"."""
    return not words[0].islower() and not words.split()[-1][0].islower()
