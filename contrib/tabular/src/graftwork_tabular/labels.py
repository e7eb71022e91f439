"""Labels that are probably one and the same, typed in two ways."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from graftwork_tabular.layout import listed

# Signs that carry meaning stay: A+ and A-, C and C#, -1 and 1, .5 and 5, <50 and >50.
_AROUND = re.compile(r"""^[\s"'“”„‘’«»「」¡¿(\[]+|[\s"'“”„‘’«»「」)\].,;:!?*。、]+$""")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_.,/'’‐–—-]+(?=[^\W\d_])")
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def _essence(label: str) -> str:
    """Without letter case, width and punctuation."""
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()
    return _BETWEEN_LETTERS.sub("", _AROUND.sub("", plain)) or plain


def describe_twins(labels: Iterable[str], learned: Iterable[str]) -> str:
    """Each group of look-alikes that `labels` has, or adds to the `learned` ones. Empty where there is none."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(_essence(label), []).append(label)
    for label in learned:
        group = groups.get(_essence(label), [])
        if group and label.casefold() not in map(str.casefold, group):  # another letter case finds the learned one
            group.insert(0, label)
    twins = [" and ".join(f'"{label}"' for label in group[:5]) for group in groups.values() if len(group) > 1]
    return listed(twins, 5)
