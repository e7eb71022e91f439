"""Front ends: from text to a model's symbols, as characters or as English phonemes."""

from __future__ import annotations

import functools
import logging
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from graftwork import Assets, Example, UserError, first_line
from graftwork_audio.demo import INSTALL_ESPEAK
from graftwork_audio.languages import has_dotless_i, require_english
from graftwork_audio.prompts import ABBREVIATIONS

__all__ = ["MATCHA_SYMBOLS", "FrontEnd", "FrontEndKind"]

FrontEndKind = Literal["characters", "phonemes"]

MATCHA_SYMBOLS = (
    '_;:,.!?¡¿—…"«»“” '
    + string.ascii_uppercase
    + string.ascii_lowercase
    + "ɑɐɒæɓʙβɔɕçɗɖðʤəɘɚɛɜɝɞɟʄɡɠɢʛɦɧħɥʜɨɪʝɭɬɫɮʟɱɯɰŋɳɲɴøɵɸθœɶʘɹɺɾɻʀʁɽʂʃʈʧʉʊʋⱱʌɣɤʍχʎʏʑʐʒʔʡʕʢǀǁǂǃˈˌːˑʼʴʰʱʲʷˠˤ˞↓↑→↗↘"
    + "'\u0329'ᵻ"
)
"""The table of Matcha-TTS's checkpoints. The apostrophe is there twice, and the second one is used."""

_ABBREVIATION = re.compile(rf"\b({'|'.join(ABBREVIATIONS)})\.")


class FrontEnd:
    """A way to spell text, and a table of symbols whose row 0 is the blank."""

    def __init__(self, kind: FrontEndKind, symbols: Sequence[str], *, dotless_i: bool = False) -> None:
        """`dotless_i`: as in Turkish, the small letter of I is ı, and that of İ is i."""
        self.kind, self.symbols, self._dotless_i = kind, list(symbols), dotless_i
        self._ids = {symbol: row for row, symbol in enumerate(self.symbols) if row}

    @classmethod
    def load(cls, assets: Assets) -> FrontEnd:
        return cls(**assets.load("text"))

    def store(self, assets: Assets) -> None:
        stored: dict[str, Any] = {"kind": self.kind, "symbols": self.symbols}
        if self._dotless_i:
            stored["dotless_i"] = True
        assets.save("text", stored)

    @classmethod
    def fit(cls, assets: Assets, kind: FrontEndKind, examples: Iterable[Example]) -> FrontEnd:
        """For `Task.fit`. Characters are those of the corpus, after a base's; phonemes have a fixed table."""
        if "text" in assets:
            front_end = cls.load(assets)
        elif kind == "phonemes":
            front_end = cls(kind, MATCHA_SYMBOLS)
        else:
            front_end = cls(kind, [""], dotless_i=has_dotless_i(examples))
        if front_end.kind == "characters":
            found = {symbol for example in examples for symbol in front_end.spell(example.values["text"])}
            symbols = front_end.symbols + sorted(front_end.unknown(found))
            front_end = cls("characters", symbols, dotless_i=front_end._dotless_i)
        else:
            require_english(examples, has_base="text" in assets)
            _espeak()  # its absence is one error, not one for each row
        front_end.store(assets)
        return front_end

    def spell(self, text: str) -> str:
        """The symbols for `text`, one per code point. Not for several threads at once."""
        if self.kind == "phonemes":
            return _english_phonemes(text)
        if self._dotless_i:
            text = unicodedata.normalize("NFC", text).replace("I", "ı").replace("İ", "i")
        return characters(text)

    def unknown(self, spelling: Iterable[str]) -> list[str]:
        return [symbol for symbol in dict.fromkeys(spelling) if symbol not in self._ids]

    def encode(self, spelling: str) -> list[int]:
        """Rows of the table, with blanks around and between: 2n + 1. Else a `UserError`, without a place."""
        if unknown := self.unknown(spelling):
            named = ", ".join(f'"{symbol}" (U+{ord(symbol):04X})' for symbol in unknown[:10])
            if self.kind == "phonemes":
                raise UserError(f"the text is pronounced with {named}, unknown among the phonemes. Respell the word.")
            known = "".join(self.symbols[1:121])
            if len(self.symbols) > 121:
                known += "…"
            raise UserError(f'the text has {named}, unknown from the training data. Write it with "{known}".')
        if not any(map(str.isalnum, spelling)):
            raise UserError("the text has nothing that can be pronounced. Write words.")
        ids = [0] * (2 * len(spelling) + 1)
        ids[1::2] = [self._ids[symbol] for symbol in spelling]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.symbols[row] for row in ids if row)


def characters(text: str) -> str:
    """Lower case and single spaces, with an accent typed apart from its letter joined to it."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


def _english_phonemes(text: str) -> str:
    """Matcha-TTS's english_cleaners2."""
    backend, unidecode = _espeak()
    plain = _ABBREVIATION.sub(lambda match: ABBREVIATIONS[match[1]], unidecode(text).lower())
    plain = " ".join(re.sub(r"[\x00-\x1f]", " ", plain).split())  # espeak reads control codes as commands
    phonemes = " ".join(backend.phonemize([plain], strip=True)) if plain else ""
    return " ".join(re.sub(r"[()\[\]{}]", "", phonemes).split())


@functools.cache
def _espeak() -> tuple[Any, Any]:
    otherwise = "A new run can do without: task.front_end=characters."
    try:
        from phonemizer.backend import EspeakBackend
        from unidecode import unidecode
    except ImportError as error:
        raise UserError(f"Phonemes need an extra: pip install 'graftwork-audio[phonemes]'. {otherwise}") from error
    quiet = logging.Logger("phonemizer", logging.CRITICAL)  # it warns whenever espeak joins two words
    try:
        options = {"preserve_punctuation": True, "with_stress": True, "language_switch": "remove-flags"}
        return EspeakBackend("en-us", logger=quiet, **options), unidecode
    except (OSError, RuntimeError) as error:
        raise UserError(f"Phonemes need espeak-ng ({first_line(error)}). {INSTALL_ESPEAK} {otherwise}") from error
