"""Turns a sentence into what the model reads: its prompt and, in an aligned run, its units (sounds and pauses)."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graftwork
from graftwork import Base, UserError
from graftwork_audio.alignment import Units
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.text import FrontEnd
from graftwork_hf import load_tokenizer

TOKENIZER = "tokenizer"
"""The asset folder of a run's tokenizer."""
NO_UNITS = np.zeros((0, Units.WIDTH), np.int64)


class Text(NamedTuple):
    """A sentence as the model reads it."""

    prompt: np.ndarray
    units: np.ndarray
    """Empty unless the run is aligned."""
    warning: str = ""


def text_ids(tokenizer: Any, text: str, reserved: Sequence[int] | np.ndarray = ()) -> list[int]:
    """Tokenize a text. Raises `UserError` if it contains a special token, or something that the tokenizer lacks."""
    if text.encode(errors="replace").decode() != text:
        raise UserError("the text holds bytes that are not characters. Save it as UTF-8.")
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    for token in np.array(ids, np.int64)[np.isin(ids, reserved) | np.isin(ids, tokenizer.all_special_ids)].tolist():
        if (name := tokenizer.convert_ids_to_tokens(token)) in text:
            raise UserError(f'the text holds "{name}", which is one of the model\'s own tokens. Remove it.')
        unknown = (c for c in text if token in tokenizer.encode(c, add_special_tokens=False))
        raise UserError(f'the tokenizer does not know "{next(unknown, text[:40])}". Spell it another way.')
    return ids


class TextTask(graftwork.Task):
    @abstractmethod
    def prompt(self, text: str, speaker: str) -> np.ndarray:
        """The tokens before the speech, or a `UserError` without a place. `speaker` is a name or a description."""

    def speakable(self, text: str) -> tuple[str, str]:
        """Adapt a text to what the model has learned. Returns it with a warning or "", or raises a `UserError`."""
        return text, ""

    @functools.cached_property
    def language(self) -> str | None:
        return self.assets.load("language")["code"] if "language" in self.assets else None

    def in_words(self, text: str, language: str | None = None) -> str:
        language = language or self.language
        return spoken_form(text, language) if language else text

    def read_text(self, text: str, voice: str, language: str | None = None, is_new: bool = False) -> Text:
        """`is_new` means that the text is not from the corpus, so it may have symbols that the model never saw."""
        words = text if self.settings.front_end == "ipa" else self.in_words(text, language)
        warning = ""
        if self.front_end:
            spelling, warning = with_known_symbols(self.front_end.spell(words), self.front_end.symbols[1:])
            if self.settings.is_aligned:
                return Text(self.prompt(words, voice), self.units.of(spelling), warning)
            words = spelling
        elif is_new:
            words, warning = self.speakable(words)
        return Text(self.prompt(words, voice), NO_UNITS, warning)

    @functools.cached_property
    def front_end(self) -> FrontEnd | None:
        return FrontEnd.load(self.assets) if self.settings.front_end else None

    @functools.cached_property
    def units(self) -> Units:
        return Units(FrontEnd.load(self.assets))

    @property
    def unit_symbols(self) -> int:
        """How many different symbols the units have, or 0 if the run is not aligned."""
        return len(self.units.is_pause) if self.settings.is_aligned else 0

    @functools.cached_property
    def tokenizer(self) -> Any:
        folder = self.assets.folder / TOKENIZER
        return load_tokenizer(Base(str(folder))) if folder.is_dir() else None
