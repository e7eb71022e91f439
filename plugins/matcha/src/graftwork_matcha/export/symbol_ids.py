"""The ids that Piper and sherpa-onnx send, and their way to a model's tokens."""

from __future__ import annotations

import unicodedata

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_audio.substitutes import substitutes_for
from graftwork_audio.text import FrontEnd

RESERVED = {"_": 0, "^": 1, "$": 2}
"""Padding, start and end, as those runtimes have them built in."""


class SymbolIds(nn.Module):
    """Row r of the model's table has the id r + 2.

    Piper sends a letter and its accents one by one. So their parts have ids too, after those, and are joined again.
    """

    rows: Tensor
    joins: Tensor

    def __init__(self, front_end: FrontEnd) -> None:
        super().__init__()
        self.of_symbol = {symbol: row + 2 for row, symbol in enumerate(front_end.symbols) if row}
        self.count, rows = len(front_end.symbols) + 2, [0, 0, 0, *range(1, len(front_end.symbols))]
        known = dict(self.of_symbol)

        def id_of(text: str) -> int:
            text = unicodedata.normalize("NFC", text) if len(text) > 1 else text
            if text not in self.of_symbol:
                self.of_symbol[text], self.count = self.count, self.count + 1
                rows.append(0)
            return self.of_symbol[text]

        decomposed = [unicodedata.normalize("NFD", symbol) for symbol in known]
        joins = {
            (id_of(parts[:end]), id_of(parts[end]), id_of(parts[: end + 1]))
            for parts in decomposed
            for end in range(1, len(parts))
        }
        self.rounds = max(map(len, decomposed)) - 1
        self.register_buffer("joins", torch.tensor(sorted(joins), dtype=torch.int64).view(-1, 3))  # first, second, both
        self.register_buffer("rows", torch.tensor(rows))

        self.table = {symbol: [each] for symbol, each in self.of_symbol.items() if len(symbol) == 1}
        if front_end.kind == "characters":  # they do not lower the case
            capitals = {symbol.upper(): ids for symbol, ids in self.table.items() if len(symbol.upper()) == 1}
            self.table = capitals | self.table
        near = {symbol: [known[part] for part in other] for symbol, other in substitutes_for(known).items()}
        silent: dict[str, list[int]] = {symbol: [] for symbol in front_end.silent}
        self.table = near | self.table | silent | {symbol: [each] for symbol, each in RESERVED.items()}
        """Each code point's ids."""

    def forward(self, ids: Tensor) -> Tensor:
        """[T] -> tokens [2n + 1]"""
        ids = ids[ids >= len(RESERVED)]
        for _ in range(self.rounds):
            following = F.pad(ids, (0, 1))[1:]
            matches = (ids[:, None] == self.joins[:, 0]) & (following[:, None] == self.joins[:, 1])
            joined = (matches * self.joins[:, 2]).sum(1)
            ids = torch.where(joined > 0, joined, ids)[F.pad(joined, (1, 0))[:-1] == 0]
        rows = self.rows[ids]
        rows = rows[rows > 0]
        return F.pad(torch.stack([rows, rows * 0], 1).flatten(), (1, 0))
