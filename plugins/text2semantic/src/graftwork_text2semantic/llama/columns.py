"""How a text and its codes are laid out in columns of one token and K codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graftwork import UserError
from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.llama.model import END_CODE, FIRST_CODE, NO_CODE
from graftwork_text2semantic.texts import text_ids


class Layout:
    """A prompt's tokens, a `frame` token over each frame's codes, then `end`.

    Without codebook rows (`flat`), the one codebook's codes are themselves tokens: `code_ids`.
    """

    def __init__(self, tokenizer: Any, codebooks: Codebooks, flat: bool) -> None:
        self.tokenizer, self.rows = tokenizer, 0 if flat else codebooks.count
        first = 256 if tokenizer is None else len(tokenizer)
        self.without_text = np.array([first])  # the token that ends every prompt
        self.frame, self.end = first + 1, first + 2
        self.code_ids = first + 3 + np.arange(codebooks.size) if flat else None
        self.size = first + 3 + flat * codebooks.size

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        """The speaker is not a token here: the model adds its embedding to every column."""
        ids = list(text.encode(errors="replace")) if self.tokenizer is None else text_ids(self.tokenizer, text)
        return np.array([*ids, *self.without_text], np.int64)

    def columns(self, prompt: np.ndarray, codes: np.ndarray, ended: bool) -> np.ndarray:
        """prompt [P], codes [T, codebooks] -> [P + T + ended, 1 + K]"""
        columns = np.full((len(prompt) + len(codes) + ended, 1 + self.rows), NO_CODE, np.int64)
        columns[: len(prompt), 0] = prompt
        frames = columns[len(prompt) : len(prompt) + len(codes)]
        if self.code_ids is None:
            frames[:, 0], frames[:, 1:] = self.frame, codes + FIRST_CODE
        else:
            frames[:, 0] = self.code_ids[codes[:, 0]]
        if ended:
            columns[-1, 0], columns[-1, 1:] = self.end, END_CODE
        return columns


class FishLayout(Layout):
    """fish-speech's layout. It uses only the tokenizer's own tokens, and the speaker is part of the text."""

    def __init__(self, tokenizer: Any, codebooks: Codebooks, flat: bool, size: int) -> None:
        super().__init__(tokenizer, codebooks, flat)
        self.size, self.frame, self.end = size, tokenizer.pad_token_id, tokenizer.eos_token_id
        if None in (self.end, tokenizer.bos_token_id) or (not flat and self.frame in (None, self.end)):
            raise UserError(
                "--base: its tokenizer must have distinct start, end and padding tokens. Use the model's own."
            )
        self.without_text = np.array([tokenizer.bos_token_id])
        if flat:
            self.code_ids = np.array(tokenizer.convert_tokens_to_ids([f"<s:{code}>" for code in range(codebooks.size)]))

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        text_ids(self.tokenizer, f"{speaker} {text}", () if self.code_ids is None else self.code_ids)
        whole = f"[INST] [SPK: {speaker}] {text} [/INST]" if speaker else f"[INST] {text} [/INST]"
        return np.array([*self.without_text, *self.tokenizer.encode(whole, add_special_tokens=False)], np.int64)
