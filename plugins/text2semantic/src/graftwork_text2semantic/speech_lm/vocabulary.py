"""A prompt's tokens in one tokenizer, and the sequences made of them. T frames, K codebooks, U units."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.prompts import Prompt
from graftwork_text2semantic.reading import Take
from graftwork_text2semantic.texts import text_ids

_NEXT, _UNIT = "<|next|>", "<|unit_{}|>"


def speech_tokens(prompt: Prompt, codebooks: Codebooks, symbols: int) -> list[str]:
    """`symbols` is the number of the front end's symbols in an aligned run, and otherwise 0."""
    codes = map(prompt.code_token, range(codebooks.count * codebooks.size))
    return [*prompt.controls, *codes, *_interleaving_tokens(symbols)]


def _interleaving_tokens(symbols: int) -> list[str]:
    return [_NEXT, *map(_UNIT.format, range(symbols))] if symbols else []


class Vocabulary:
    """Each token's id is looked up, not computed from an offset, because other trainers add them in another order."""

    def __init__(self, tokenizer: Any, codebooks: Codebooks, prompt: Prompt, symbols: int) -> None:
        self.tokenizer, self._prompt = tokenizer, prompt
        table = tokenizer.get_vocab()
        codes = [table[prompt.code_token(number)] for number in range(codebooks.count * codebooks.size)]
        self.code_ids = np.reshape(codes, (codebooks.count, codebooks.size))
        self._code_of = {token: number % codebooks.size for number, token in enumerate(codes)}
        self.start, self.end = (table[token] for token in prompt.start_and_end)
        self.closing = np.array(tokenizer.encode(prompt.template.partition("{speech}")[2], add_special_tokens=False))
        """The end token, and whatever the template has after it."""
        self.next = table.get(_NEXT, -1)
        self.unit_ids = np.array([table[_UNIT.format(symbol)] for symbol in range(symbols)], np.int64)
        others = [*prompt.controls, *_interleaving_tokens(symbols)]
        self._reserved = np.array([*codes, *(table[token] for token in others if token in table)])

    def prompt(self, text: str, voice: str) -> np.ndarray:
        """The tokens up to and including the start of speech. `voice` is a speaker's name, or a description."""
        text_ids(self.tokenizer, f"{voice} {text}", self._reserved)
        template = (voice and self._prompt.with_voice) or self._prompt.template
        fields = {"text": text, "voice": voice}
        opening = re.sub(r"\{(text|voice)\}", lambda field: fields[field[1]], template.partition("{speech}")[0])
        ids = self.tokenizer.encode(opening, add_special_tokens=self._prompt.adds_start_token, verbose=False)
        return np.array(ids[: ids.index(self.start) + 1], np.int64)  # some tokenizers append their end token

    def sequence(self, prompt: np.ndarray, codes: np.ndarray, ended: bool) -> np.ndarray:
        """The prompt, then codes [T, K] frame by frame."""
        if self._prompt.drops_repeats:
            codes = codes[np.diff(codes[:, 0], prepend=-1) != 0]
        closing = self.closing if ended else self.closing[:0]
        return np.concatenate([prompt, self._frames(codes).ravel(), closing])

    def interleaved(self, take: Take, is_hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels that follow the prompt: each unit's token, and then that unit's frames.

        The label for any unit is `<|next|>`, because the text says which unit comes next. For a frame that
        `is_hidden` [T], the input has the unit's token again in place of the frame's last code.
        """
        labels, units = self._frames(take.codes), self.unit_ids[take.units[:, 0]]
        inputs = labels.copy()
        inputs[is_hidden, -1] = units[take.places[is_hidden]]
        starts = np.searchsorted(take.places, np.arange(len(units) + 1)) * labels.shape[1]
        return np.insert(inputs.ravel(), starts, [*units, self.end]), np.insert(labels.ravel(), starts, self.next)

    def codes(self, tokens: list[int]) -> np.ndarray:
        """Speech tokens, frame by frame -> codes [T, K]"""
        return np.reshape([self._code_of[token] for token in tokens], (-1, len(self.code_ids)))

    def _frames(self, codes: np.ndarray) -> np.ndarray:
        return self.code_ids[np.arange(len(self.code_ids)), codes]
