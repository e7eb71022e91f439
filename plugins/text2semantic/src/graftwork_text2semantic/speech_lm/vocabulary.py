"""The speech and control tokens, and the prompts made of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.reading import text_ids

CODE = "<|s_{}|>"
"""Code c of codebook k is token k * size + c."""
CONTROLS = [
    f"<|{part}_{side}|>" for part in ("text_prompt", "voice_description", "speech") for side in ("start", "end")
]


def speech_tokens(codebooks: Codebooks) -> list[str]:
    return [*CONTROLS, *map(CODE.format, range(codebooks.count * codebooks.size))]


class Vocabulary:
    """Ids come from a table, never from an offset: other trainers add the same tokens in another order."""

    def __init__(self, tokenizer: Any, codebooks: Codebooks, layout: str) -> None:
        self.tokenizer, self._layout = tokenizer, layout
        table = tokenizer.get_vocab()
        self._reserved = np.array([table[token] for token in speech_tokens(codebooks)])
        self.code_ids = self._reserved[len(CONTROLS) :].reshape(codebooks.count, codebooks.size)
        self.start, self.end = table["<|speech_start|>"], table["<|speech_end|>"]

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        """Up to and with `<|speech_start|>`. `speaker` is a name, or a voice's description."""
        text_ids(self.tokenizer, f"{speaker} {text}", self._reserved)
        voice = speaker and f"<|voice_description_start|>{speaker}<|voice_description_end|>"
        words = f"<|text_prompt_start|>{text}<|text_prompt_end|>"
        if self._layout == "inworld":
            opening = f"Given the following voice description {voice} convert" if voice else "Convert"
            voice, words = f"{opening} the text to speech:", f"{words}\n"
        ids = self.tokenizer.encode(f"{voice}{words}<|speech_start|>", verbose=False)
        return np.array(ids[: ids.index(self.start) + 1], np.int64)  # some tokenizers append their end token

    def sequence(self, prompt: np.ndarray, codes: np.ndarray, ended: bool) -> np.ndarray:
        """The prompt, then codes [T, K] frame by frame."""
        speech = self.code_ids[np.arange(len(self.code_ids)), codes].ravel()
        return np.concatenate([prompt, speech, np.full(int(ended), self.end)])

    def codes(self, tokens: list[int]) -> np.ndarray:
        """Speech tokens, frame by frame -> codes [T, K]"""
        ids = self.code_ids.ravel()
        order = ids.argsort()
        places = order[np.searchsorted(ids, tokens, sorter=order)]
        return np.reshape(places % self.code_ids.shape[1], (-1, len(self.code_ids)))
