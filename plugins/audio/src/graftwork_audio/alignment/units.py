"""Splits a spelling into the units that get durations: sounds with their marks, and possible pauses between words."""

from __future__ import annotations

import unicodedata

import numpy as np

from graftwork_audio.text import FrontEnd

_STRESS = "ˈˌ"


class Units:
    """A unit is a row of `WIDTH` symbol ids: its main symbol, then its marks, then zeros.

    A run of spaces and punctuation is one pause, which may last no time. Every text begins and ends with one, whose
    main symbol is 0 unless the text has punctuation there.
    """

    WIDTH = 3

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self.is_pause = np.array([not (symbol.isalnum() or _is_mark(symbol)) for symbol in front_end.symbols])
        """Whether each symbol id is a space or punctuation."""

    def of(self, spelling: str) -> np.ndarray:
        """[units, WIDTH]. An unknown symbol is a `UserError`, without a place."""
        ids = self.front_end.encode(spelling)[1::2]
        is_phonetic = self.front_end.kind != "characters"
        units: list[list[int]] = [[0]]
        stress: list[int] = []
        for symbol, row in zip(spelling, ids, strict=True):
            after_pause = self.is_pause[units[-1][0]]
            if is_phonetic and symbol in _STRESS:
                stress = [row]
            elif is_phonetic and _is_mark(symbol) and not after_pause:
                units[-1].append(row)
            elif not self.is_pause[row]:
                units.append([row, *stress])
                stress = []
            elif not after_pause:
                units.append([row])
            elif symbol != " " and self.front_end.symbols[units[-1][0]] in ("", " "):
                units[-1] = [row]  # punctuation says more about a pause than a space does
        if not self.is_pause[units[-1][0]]:
            units.append([0])
        return np.array([(unit + [0] * self.WIDTH)[: self.WIDTH] for unit in units])

    def pauses(self, units: np.ndarray) -> np.ndarray:
        """[units]: which of them are pauses."""
        return np.asarray(self.is_pause[units[:, 0]])

    def spelling(self, units: np.ndarray) -> str:
        """The units as text, for messages."""
        spelled = (self.front_end.decode(unit) for unit in units.tolist())
        return "".join("".join(sorted(unit, key=lambda symbol: symbol not in _STRESS)) for unit in spelled).strip()


def _is_mark(symbol: str) -> bool:
    """Length, aspiration, accents and the like."""
    return bool(symbol) and unicodedata.category(symbol) in ("Lm", "Mn", "Mc")
