"""Substitutes for symbols that a model did not see in training."""

from __future__ import annotations

import unicodedata
from collections.abc import Container, Iterator

from graftwork import UserError

__all__ = ["substitutes_for", "with_known_symbols"]

_SIMILAR = (
    "’' ‘' ʼ' `' ´' “\" ”\" „\" «\" »\" –- —, …. !. ?. ;, :, ,. 。. ，, ！! ？? "
    "øo œe æa łl đd ðd þt ıi qk ck kc xs zs wv vw yi jy "
    "ʒʃ ʃs θs ðz χx xk çʃ ŋn ɲn ɬl ɫl ɭl ʎl ɾr rɹ rɾ ʁɾ ɹɾ ʏy yʏ ɐə ᵻɪ ɚə ɜə ɒɔ ɔo ɑa aɑ ʌa ɛe ɪi ʊu ʋv βb ɣɡ gɡ ɡg"
)
"""Pairs of a symbol and a similar-sounding substitute. If a symbol has several pairs, the best comes first."""
_MAX_LOST_SHARE = 1 / 3


def with_known_symbols(spelling: str, known: Container[str]) -> tuple[str, str]:
    """`spelling` in `known` symbols, and a warning that says what was changed, or "".

    An unknown symbol becomes its plain letter or a similar sound, or else is left out. Losing over a third of the
    letters, or a digit, is a `UserError` without a place. Spaces stay.
    """
    changes = {symbol: substitute(symbol, known) for symbol in spelling if symbol not in known and symbol != " "}
    lost = [symbol for symbol, other in changes.items() if symbol.isalnum() and not other]
    if digits := [symbol for symbol in lost if symbol.isdigit()]:
        raise UserError(
            f"the text has {describe_symbols(digits)}, unknown from the training data. "
            "Write numbers as words, or name the language whose words they are: language=CODE."
        )
    if sum(symbol in lost for symbol in spelling) > _MAX_LOST_SHARE * sum(map(str.isalnum, spelling)):
        raise UserError(f"the text has {describe_symbols(lost)}, unknown from the training data. Spell it another way.")

    def replacement(symbol: str) -> str:
        separates_words = not symbol.isalnum() and not unicodedata.combining(symbol) and symbol not in "'’ʼ‘"
        return changes[symbol] or (" " if separates_words else "")

    said = "".join(replacement(symbol) if symbol in changes else symbol for symbol in spelling)
    notes = [
        f'saying "{other}" for "{symbol}"'
        for symbol, other in changes.items()
        if other and (symbol.isalnum() or symbol in "?!")  # other punctuation makes no audible difference
    ]
    if left_out := [symbol for symbol, other in changes.items() if not other]:
        notes.append(f"leaving out {' '.join(left_out)}")
    return " ".join(said.split()), f"{', '.join(notes)}, which the training data did not have" if notes else ""


def substitute(symbol: str, known: Container[str]) -> str:
    """Known symbols that may stand for `symbol`; "" if there are none."""
    return next((other for other in _candidates(symbol) if other and all(part in known for part in other)), "")


def substitutes_for(known: Container[str]) -> dict[str, str]:
    """For an export's table: the usual symbols that are not `known`, with what `with_known_symbols` puts for them."""
    usual = [*(pair[0] for pair in _SIMILAR.split()), *map(chr, range(0xDF, 0x180))]
    return {symbol: other for symbol in usual if symbol not in known and (other := substitute(symbol, known))}


def describe_symbols(symbols: list[str]) -> str:
    return ", ".join(f'"{symbol}" (U+{ord(symbol):04X})' for symbol in symbols[:10])


def _candidates(symbol: str) -> Iterator[str]:
    yield symbol.swapcase()
    if unicodedata.category(symbol) != "Lm":  # ʲ is not a j
        plain = "".join(part for part in unicodedata.normalize("NFKD", symbol) if not unicodedata.combining(part))
        yield from (plain.casefold(), plain)
    yield from (pair[1] for pair in _SIMILAR.split() if pair[0] == symbol.lower())
