"""Parses numbers as people write them. Both decimal marks are tried, and `CellReader` chooses if both work."""

from __future__ import annotations

import functools
import re
import unicodedata
from dataclasses import dataclass

# Full-width signs, and typographers' minus, apostrophe and spaces. NFKC would also turn 10² into 102.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans("−–’\xa0\u202f\u2009", "--'   ")
_PARTS = re.compile(
    r"(?P<sign>[-+]?) ?(?P<before>(?:[A-Z]{0,2}[^\w\s.,+()-]|[A-Z]{3}(?= ))?) ?(?P<late_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>[eE][-+]?\d{1,3})?(?P<minus>-?)"
    r" ?(?P<after>(?:[^\W\d_]|[^\w\s.,+()-])(?:[^\W\d_]|/){0,9})?"
)
_CURRENCY_CODES = ("USD", "EUR", "GBP", "CHF", "JPY", "CNY", "INR", "CAD", "AUD")
_MAX_LENGTH = 400
"""Long enough for any float written out in full. Longer cells are not even matched."""


def _digits(mark: str, grouping: str) -> re.Pattern[str]:
    """A pattern for digits in groups of three, or in Indian groups such as 12,34,567."""
    grouped = rf"[1-9]\d{{0,2}}(?P<by>[{grouping}' ])(?:(?:\d{{3}}(?P=by))*|(?:\d\d,)+)\d{{3}}"
    return re.compile(rf"(?P<whole>\d*|{grouped})(?:[{mark}](?P<fraction>\d*))?")


_DIGITS = {"point": _digits(".", ","), "comma": _digits(",", ".")}


@dataclass(frozen=True)
class Numeral:
    readings: dict[str, float]
    """The value under each decimal mark that fits: `point`, `comma` or both."""
    unit: str = ""


def is_currency(unit: str) -> bool:
    return bool(unit) and unicodedata.category(unit[-1]) == "Sc"


@functools.lru_cache(maxsize=2**14)
def read_numeral(text: str) -> Numeral | None:
    """`1 234,5`, `(12.50)`, `$1,200`, `7-`, `25%`, `3 kg`; None for anything that is not a number."""
    text = text.translate(_PLAIN)
    bracketed = text.startswith("(") and text.endswith(")")
    parts = _PARTS.fullmatch(text[1:-1] if bracketed else text) if len(text) < _MAX_LENGTH else None
    if parts is None:
        return None
    signs = parts["sign"] + parts["late_sign"] + parts["minus"]
    if bracketed:  # accountants write negative numbers in brackets
        signs += "-"
    before, after = parts["before"], parts["after"] or ""
    if len(signs) > 1 or (before and (after or not (is_currency(before) or before in _CURRENCY_CODES))):
        return None
    power = int(parts["exponent"][1:]) if parts["exponent"] else 0
    if after == "%":
        power -= 2
    readings = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(parts["digits"]):
            whole = digits["whole"].replace(digits["by"] or " ", "")
            if not (digits["by"] and parts["exponent"]):  # nobody groups the digits of 1.234e5
                readings[mark] = float(f"{signs}{whole or 0}.{digits['fraction'] or 0}e{power}")
    return Numeral(readings, before or after) if readings else None
