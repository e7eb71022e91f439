"""Tokenizing queries and documents. Every text goes through here, so that its prefix is applied exactly once."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from graftwork import Base, UserError, first_line
from graftwork_hf import load_tokenizer
from graftwork_retrieval.pretrained.encoders import tokenizer_place
from graftwork_retrieval.pretrained.recipe import CHARACTERS_PER_TOKEN, Chat, Side, TowerRecipe


class Tokens:
    def __init__(self, base: Base, recipe: TowerRecipe, side: Side) -> None:
        self.recipe = recipe
        self.side = side
        self._base = base
        self.tokenizer = load_tokenizer(*tokenizer_place(base, recipe.folder, recipe.adapted))
        self._lowers_text = recipe.lower_case and not self.tokenizer.is_fast
        if recipe.lower_case and self.tokenizer.is_fast:
            _add_lower_casing(self.tokenizer.backend_tokenizer)

    def __call__(self, texts: Sequence[str], prefix: str | None = None) -> tuple[list[np.ndarray], list[bool]]:
        """Return each text's token ids, and whether it was truncated."""
        if not texts:
            return [], []
        prefix = self.recipe.prefix if prefix is None else prefix
        limit = self.recipe.max_length
        chat = self.recipe.chat
        encoded = self._encode(texts, prefix, limit)
        rows = encoded["input_ids"]
        cut = [len(ids) == limit for ids in rows]
        if any(cut) and chat and chat.keeps_ending:
            ending = self._template_ending(prefix)[-limit:]
            rows = [ids[: limit - len(ending)] + ending if len(ids) == limit else ids for ids in rows]
        if encoded.encodings:  # a text may fill the length exactly
            cut = [full and bool(each.overflowing) for full, each in zip(cut, encoded.encodings, strict=True)]
        return [np.array(ids or [self.tokenizer.unk_token_id or 0], np.int32) for ids in rows], cut

    def count(self, texts: Sequence[str]) -> np.ndarray:
        """How many tokens each text has before truncation."""
        return np.array([len(ids) for ids in self._encode(texts, self.recipe.prefix, None)["input_ids"]])

    def skipped_tokens(self) -> int:
        """How many leading tokens pooling skips. These are the prefix's, if the base model excludes it from pooling."""
        if self.recipe.pools_prefix or not self.recipe.prefix or self.recipe.chat:
            return 0
        ids = self.tokenizer(self.recipe.prefix)["input_ids"]
        count = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        if count >= self.recipe.max_length:
            raise UserError(f"task.max_length: the prefix alone takes {count} tokens. Raise it.")
        return count

    def for_export(self) -> Any:
        """A copy of the tokenizer that pads on the right. With left padding, positions would depend on the batch."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    def _encode(self, texts: Sequence[str], prefix: str, limit: int | None) -> Any:
        texts = [text.removeprefix(prefix) for text in texts]
        if limit and self.tokenizer.truncation_side == "left":
            texts = [text[-limit * CHARACTERS_PER_TOKEN :] for text in texts]
        elif limit:
            texts = [text[: limit * CHARACTERS_PER_TOKEN] for text in texts]
        chat = self.recipe.chat
        texts = self._as_conversations(texts, prefix, chat) if chat else [prefix + text for text in texts]
        if self._lowers_text:
            texts = [text.lower() for text in texts]
        return self.tokenizer(
            texts,
            add_special_tokens=chat is None,  # a chat template adds its own
            truncation=limit is not None,
            max_length=limit,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )

    def _as_conversations(self, texts: Sequence[str], prefix: str, chat: Chat) -> list[str]:
        import jinja2

        def turn(role: str, text: str) -> dict[str, Any]:
            return {"role": role, "content": [{"type": "text", "text": text}] if chat.structured else text}

        opening = [turn("system", prefix)] if prefix else []
        conversations = [[*opening, turn("user", text)] for text in texts]
        options = {"task": self.side} | chat.options | {"tokenize": False}
        try:
            return list(self.tokenizer.apply_chat_template(conversations, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"--base {self._base.name}: its chat template fails on a {self.side} ({first_line(error)}). "
                f"If it takes no system turn, set task.{self.side}_prefix= (empty)."
            ) from error

    def _template_ending(self, prefix: str) -> list[int]:
        """The tokens with which the template ends, whatever the text."""
        first, second = self._encode(["0", "1 2 3 4"], prefix, None)["input_ids"]
        for count in range(min(len(first), len(second))):
            if first[-1 - count] != second[-1 - count]:
                return list(first[len(first) - count :])
        return []


def _add_lower_casing(tokenizer: Any) -> None:
    """Lower-case inside the tokenizer, as sentence-transformers does, so that special tokens keep their capitals."""
    from tokenizers import normalizers

    steps = [normalizers.Lowercase()]
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
