"""The ids that Piper and sherpa-onnx send, and how the graph turns them into a model's tokens."""

from __future__ import annotations

import unicodedata

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_audio.substitutes import substitutes_for
from graftwork_audio.text import FrontEnd
from graftwork_matcha.export.reading import GAP, MINUS_SIGNS, POINTS, readings

RESERVED = {"_": 0, "^": 1, "$": 2}
"""Padding, start and end, as those runtimes have them built in."""


class SymbolIds(nn.Module):
    """Each code point has one id, and each id stands for any number of the model's symbols.

    Row r of the model's table has the id r + 2. Further ids are for what is spoken with other symbols ("ß", "7", "%"),
    and for the parts of a letter: Piper sends a letter and its accents one by one, and the graph joins them again.
    """

    def __init__(self, front_end: FrontEnd, language: str | None = None) -> None:
        """`language` replaces the front end's for the names of digits and signs."""
        super().__init__()
        known = {symbol: row for row, symbol in enumerate(front_end.symbols) if row}
        ids = {symbol: row + 2 for symbol, row in known.items()} | RESERVED
        spellings = ["", "", "", *front_end.symbols[1:]]  # what each id stands for

        def id_of(text: str) -> int:
            text = unicodedata.normalize("NFC", text) if len(text) > 1 else text
            if text not in ids:
                ids[text] = len(spellings)
                spellings.append("")
            return ids[text]

        decomposed = [unicodedata.normalize("NFD", symbol) for symbol in known]
        joins = {
            (id_of(parts[:end]), id_of(parts[end]), id_of(parts[: end + 1]))
            for parts in decomposed
            for end in range(1, len(parts))
        }
        self.rounds = max(map(len, decomposed)) - 1
        # Each row has two ids that follow each other, and the id that replaces both.
        self.joins = nn.Buffer(torch.tensor(sorted(joins), dtype=torch.int64).view(-1, 3))

        self.reads_text = front_end.kind == "characters"
        respellings = substitutes_for(known)
        if self.reads_text:
            ids = {symbol.upper(): each for symbol, each in ids.items()} | ids  # Piper does not lower the case
            respellings |= readings(front_end, language or front_end.language)
        for text, spelling in respellings.items():
            each = id_of(text)
            spellings[each] = spellings[each] or spelling
        points = {id_of(point): ids[f"7{point}7"] for point in POINTS if f"7{point}7" in ids}
        minus_signs = {id_of(sign): ids[f"{sign}7"] for sign in MINUS_SIGNS if f"{sign}7" in ids}
        digits = {each for symbol, each in ids.items() if symbol.isdecimal()}

        self.count = len(spellings)
        self.table = {symbol: [each] for symbol, each in ids.items() if len(symbol) == 1}
        """What the runtime sends for each code point."""
        self.table |= {symbol: [] for symbol in front_end.silent}

        self.gap, self.space = len(front_end.symbols), known.get(" ", 0)
        row_of = known | {GAP: self.gap}
        rows = [torch.tensor([row_of[symbol] for symbol in spelling], dtype=torch.int64) for spelling in spellings]
        self.rows = nn.Buffer(nn.utils.rnn.pad_sequence(rows, batch_first=True))
        self.is_letter = nn.Buffer(torch.tensor([_is_letter(symbol) for symbol in [*front_end.symbols, GAP]]))
        every_id = range(self.count)
        self.is_digit = nn.Buffer(torch.tensor([each in digits for each in every_id]))
        self.as_point = nn.Buffer(torch.tensor([points.get(each, each) for each in every_id]))
        self.as_minus = nn.Buffer(torch.tensor([minus_signs.get(each, each) for each in every_id]))

    def forward(self, ids: Tensor) -> Tensor:
        """[T] -> tokens [2n + 1]"""
        # "$" is also the id of the end. It means the end only in the last position, after a start id in the first.
        is_end = (torch.arange(ids.shape[0]) == ids.shape[0] - 1) & (ids[:1] == RESERVED["^"])
        ids = ids[(ids >= RESERVED["$"]) & ~is_end]
        for _ in range(self.rounds):
            matches = (ids[:, None] == self.joins[:, 0]) & (_following(ids)[:, None] == self.joins[:, 1])
            joined = (matches * self.joins[:, 2]).sum(1)
            ids = torch.where(joined > 0, joined, ids)[_preceding(joined) == 0]
        torch._check(ids.shape[0] < 2**31)  # or the bound that torch asserts for the rows overflows ONNX's integers
        rows = self._read(ids) if self.reads_text else self.rows[ids].flatten()
        rows = rows[rows > 0]
        return F.pad(torch.stack([rows, rows * 0], 1).flatten(), (1, 0))

    def _read(self, ids: Tensor) -> Tensor:
        """The rows for `ids`, with words for decimal points and minus signs, and spaces around all added words."""
        before_digit, after_digit = self.is_digit[_following(ids)], self.is_digit[_preceding(ids)]
        after_word = after_digit | self.is_letter[self.rows[_preceding(ids)][:, 0]]
        ids = torch.where(before_digit & after_digit, self.as_point[ids], ids)
        ids = torch.where(before_digit & ~after_word, self.as_minus[ids], ids)
        rows = self.rows[ids].flatten()
        rows = rows[rows > 0]
        for neighbours in (_following, _preceding):
            rows = rows[(rows != self.gap) | self.is_letter[neighbours(rows)]]
        return torch.where(rows == self.gap, self.space, rows)


def _is_letter(symbol: str) -> bool:
    """Marks count too, since many words in Indic scripts end in a vowel sign."""
    return bool(symbol) and unicodedata.category(symbol)[0] in "LM"


def _following(values: Tensor) -> Tensor:
    return F.pad(values, (0, 1))[1:]


def _preceding(values: Tensor) -> Tensor:
    return F.pad(values, (1, 0))[:-1]
