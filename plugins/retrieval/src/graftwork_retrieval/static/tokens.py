"""Fast tokenizing without the teacher's prefix and special tokens. It takes most of a static model's time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from graftwork import Base, UserError
from graftwork_retrieval.pretrained.recipe import CHARACTERS_PER_TOKEN, Side, TowerRecipe
from graftwork_retrieval.pretrained.tokens import Tokens

_MOST_WORDS = 500_000
_LONGEST_WORD = 64


class StaticTokens(Tokens):
    """`count` is the same as the teacher's, so both split documents into the same passages."""

    def __init__(self, base: Base, recipe: TowerRecipe, side: Side) -> None:
        super().__init__(base, recipe, side)
        if not self.tokenizer.is_fast:
            raise UserError(
                f"--base {base.name}: a static model needs its tokenizer.json. Choose a model that has one."
            )
        self.backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        spans_words = any(" " in token.content for token in self.backend.get_added_tokens_decoder().values())
        self._is_word_by_word = (
            isinstance(self.backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer) and not spans_words
        )
        self._words: dict[str, bytes] = {}
        self._nothing = np.array([self.tokenizer.unk_token_id or 0], np.int32)

    def __call__(self, texts: Sequence[str], prefix: str | None = None) -> tuple[list[np.ndarray], list[bool]]:
        limit = self.recipe.max_length
        texts = [text.removeprefix(self.recipe.prefix)[: limit * CHARACTERS_PER_TOKEN] for text in texts]
        rows = self._word_by_word(texts) if self._is_word_by_word else self._encoded(texts)
        return [ids[:limit] if len(ids) else self._nothing for ids in rows], [len(ids) > limit for ids in rows]

    def _encoded(self, texts: list[str]) -> list[np.ndarray]:
        return [
            np.array(each.ids, np.int32) for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _word_by_word(self, texts: list[str]) -> list[np.ndarray]:
        """BERT's tokens never reach across a space, so each word is tokenised only once."""
        if len(self._words) > _MOST_WORDS:
            self._words.clear()
        known = self._words
        split = [text.split(" ") for text in texts]
        new = list(set(itertools.chain.from_iterable(split)).difference(known))
        known.update(zip(new, (ids.tobytes() for ids in self._encoded(new)), strict=True))
        rows = [np.frombuffer(b"".join(map(known.__getitem__, words)), np.int32) for words in split]
        for word in new:
            if len(word) > _LONGEST_WORD:  # a script without spaces, which would only fill the memory
                del known[word]
        return rows
