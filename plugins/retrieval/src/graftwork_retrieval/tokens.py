"""Text to token ids. Every path goes through here, so a prefix is applied exactly once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graftwork import Base, UserError
from graftwork_hf import load_tokenizer
from graftwork_retrieval.recipe import TowerRecipe

_CHARACTERS_PER_TOKEN = 64
"""More than any text needs, and a bound on the time that one huge text can take."""


class Tokens:
    def __init__(self, base: Base, recipe: TowerRecipe) -> None:
        self.recipe = recipe
        self.tokenizer = load_tokenizer(base, recipe.folder)

    def __call__(self, texts: Sequence[str], prefix: str | None = None) -> tuple[list[np.ndarray], list[bool]]:
        """The ids of each text, and whether it was cut."""
        if not texts:
            return [], []
        prefix, limit = self.recipe.prefix if prefix is None else prefix, self.recipe.max_length
        texts = [text[: limit * _CHARACTERS_PER_TOKEN] for text in texts]
        texts = [text if text.startswith(prefix) else prefix + text for text in texts]
        texts = [text.lower() for text in texts] if self.recipe.lower_case else texts
        encoded = self.tokenizer(
            texts, truncation=True, max_length=limit, return_attention_mask=False, return_token_type_ids=False
        )
        rows = [np.array(ids or [self.tokenizer.unk_token_id or 0], np.int32) for ids in encoded["input_ids"]]
        if encoded.encodings:
            return rows, [
                len(row) == limit and bool(e.overflowing) for row, e in zip(rows, encoded.encodings, strict=True)
            ]
        return rows, [len(row) == limit for row in rows]

    def unpooled(self) -> int:
        """How many leading tokens pooling leaves out: the prefix's, where the base says so."""
        if self.recipe.pools_prefix or not self.recipe.prefix:
            return 0
        ids = self.tokenizer(self.recipe.prefix)["input_ids"]
        count = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        if count >= self.recipe.max_length:
            raise UserError(f"task.max_length: the prefix alone takes {count} tokens. Raise it.")
        return int(count)
