"""Finds labels that are probably the same label typed in two ways."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from graftwork_tabular.layout import listed

# Punctuation that carries meaning is kept: A+ and A-, C and C#, -1 and 1, .5 and 5, <50 and >50.
_AROUND = re.compile(r"""^[\s"'“”„‘’«»「」¡¿(\[]+|[\s"'“”„‘’«»「」)\].,;:!?*。、]+$""")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_.,/'’‐–—-]+(?=[^\W\d_])")
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def _canonical(label: str) -> str:
    """The label without differences of letter case, character width and punctuation."""
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()
    return _BETWEEN_LETTERS.sub("", _AROUND.sub("", plain)) or plain


def describe_lookalikes(labels: Iterable[str], learned: Iterable[str]) -> str:
    """List the groups of look-alikes among `labels`, and between them and the `learned` ones. Empty if none."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(_canonical(label), []).append(label)
    for label in learned:
        group = groups.get(_canonical(label), [])
        if group and label.casefold() not in map(str.casefold, group):  # a difference in case alone is harmless
            group.insert(0, label)
    lookalikes = [" and ".join(f'"{label}"' for label in group[:5]) for group in groups.values() if len(group) > 1]
    return listed(lookalikes, 5)
