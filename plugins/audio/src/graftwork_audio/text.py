"""Front ends: from text to a model's symbols, as characters or as phonemes."""

from __future__ import annotations

import itertools
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from graftwork import Assets, Example, UserError
from graftwork_audio import phonemes
from graftwork_audio.languages import (
    ENGLISH,
    corpus_language,
    fitting_language,
    has_dotless_i,
    name_of,
    primary,
    refuse_phonetic_spelling,
)
from graftwork_audio.lexicon import INLINE_PHONEMES
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import describe_symbols

__all__ = ["MATCHA_SYMBOLS", "FrontEnd", "FrontEndKind"]

FrontEndKind = Literal["characters", "phonemes", "ipa"]

MATCHA_SYMBOLS = (
    '_;:,.!?¡¿—…"«»“” '
    + string.ascii_uppercase
    + string.ascii_lowercase
    + "ɑɐɒæɓʙβɔɕçɗɖðʤəɘɚɛɜɝɞɟʄɡɠɢʛɦɧħɥʜɨɪʝɭɬɫɮʟɱɯɰŋɳɲɴøɵɸθœɶʘɹɺɾɻʀʁɽʂʃʈʧʉʊʋⱱʌɣɤʍχʎʏʑʐʒʔʡʕʢǀǁǂǃˈˌːˑʼʴʰʱʲʷˠˤ˞↓↑→↗↘"
    + "'\u0329'ᵻ"
)
"""The table of Matcha-TTS's checkpoints. The apostrophe is there twice, and the second one is used."""
_PLACEHOLDER = "tom"
_ASCII_TO_IPA = str.maketrans("g':", "ɡˈː", "./")


class FrontEnd:
    """A way to spell text, and a table of symbols whose row 0 is the blank."""

    def __init__(
        self, kind: FrontEndKind, symbols: Sequence[str], *, dotless_i: bool = False, language: str | None = None
    ) -> None:
        """`dotless_i`: as in Turkish, the small letter of I is ı, and that of İ is i.

        Without a `language`, characters are taken as they are written, and phonemes are Matcha-TTS's English ones.
        """
        self.kind, self.symbols, self.language, self._dotless_i = kind, list(symbols), language, dotless_i
        self._ids = {symbol: row for row, symbol in enumerate(self.symbols) if row}

    @classmethod
    def load(cls, assets: Assets) -> FrontEnd:
        return cls(**assets.load("text"))

    def store(self, assets: Assets) -> None:
        optional = {"dotless_i": self._dotless_i, "language": self.language}
        stored: dict[str, Any] = {"kind": self.kind, "symbols": self.symbols}
        assets.save("text", stored | {name: value for name, value in optional.items() if value})

    @classmethod
    def fit(
        cls, assets: Assets, kind: FrontEndKind, examples: Iterable[Example], language: str | None = None
    ) -> FrontEnd:
        """For `Task.fit`. New symbols follow the base model's. The default language is that model's, or English."""
        base = cls.load(assets) if "text" in assets else None
        known = [""]
        if base:
            kind, known = base.kind, base.symbols
        if kind == "phonemes":
            language = _language_of_phonemes(examples, language, base)
        elif kind == "characters" and (language or base is None or base.language):
            language = fitting_language(examples, language, base.language if base else None)
        dotless_i = base._dotless_i if base else kind == "characters" and has_dotless_i(examples)
        speller = cls(kind, known, dotless_i=dotless_i, language=language)
        front_end = speller.extended(example.values["text"] for example in examples)
        front_end.store(assets)
        return front_end

    def extended(self, texts: Iterable[str]) -> FrontEnd:
        """A copy with the new symbols of these texts appended to its table."""
        found = {symbol for text in texts for symbol in self.spell(text)}
        symbols = self.symbols + sorted(self.unknown(found))
        return FrontEnd(self.kind, symbols, dotless_i=self._dotless_i, language=self.language)

    def spell(self, text: str) -> str:
        """The symbols for `text`, one per code point."""
        if self.kind == "ipa":
            return " ".join(unicodedata.normalize("NFD", INLINE_PHONEMES.sub(r"\1", text)).split())
        if self.kind == "phonemes" and INLINE_PHONEMES.search(text):
            return self._with_inline_phonemes(text)
        if self.language:
            text = spoken_form(text, self.language, numbers=self.kind == "characters")
        if self.kind == "phonemes":
            return phonemes.phonemes(text, self.language) if self.language else phonemes.matcha_phonemes(text)
        if self._dotless_i:
            text = unicodedata.normalize("NFC", text).replace("I", "ı").replace("İ", "i")
        return characters(text)

    def _with_inline_phonemes(self, text: str) -> str:
        """Spell the words around [[phonemes]] beside a placeholder word, or espeak-ng would stress them as if alone."""
        parts, placeholder = INLINE_PHONEMES.split(text), self.spell(_PLACEHOLDER)
        spelling = ""
        for number, (words, inline) in enumerate(itertools.zip_longest(parts[::2], parts[1::2])):
            before = _PLACEHOLDER if number else ""
            after = "" if inline is None else f" {_PLACEHOLDER}"
            sounds = self.spell(before + words + after)
            if before and sounds.startswith(placeholder):
                sounds = sounds.removeprefix(placeholder)
            elif before:
                sounds = " " + sounds.partition(" ")[2]
            if after:
                typed = unicodedata.normalize("NFD", inline.strip()).translate(_ASCII_TO_IPA)
                sounds = f"{sounds.rpartition(' ')[0]} {typed}"
            spelling += sounds
        return " ".join(spelling.split())

    @property
    def silent(self) -> str:
        """Symbols that other versions of espeak-ng write, and `spell` never does."""
        return phonemes.SILENT.get(primary(self.language or ENGLISH), "") if self.kind == "phonemes" else ""

    def unknown(self, spelling: Iterable[str]) -> list[str]:
        return [symbol for symbol in dict.fromkeys(spelling) if symbol not in self._ids]

    def encode(self, spelling: str) -> list[int]:
        """The 2n + 1 ids of n symbols, with blanks around and between. Bad text raises a `UserError`."""
        if unknown := self.unknown(spelling):
            shown = describe_symbols(unknown)
            if self.kind == "phonemes":
                raise UserError(f"the text is pronounced with {shown}, unknown among the phonemes. Respell the word.")
            known = "".join(self.symbols[1:121])
            if len(self.symbols) > 121:
                known += "…"
            raise UserError(f'the text has {shown}, unknown from the training data. Write it with "{known}".')
        if not any(map(str.isalnum, spelling)):
            raise UserError("the text has nothing that can be pronounced. Write words.")
        ids = [0] * (2 * len(spelling) + 1)
        ids[1::2] = [self._ids[symbol] for symbol in spelling]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.symbols[row] for row in ids if row)


def characters(text: str) -> str:
    """Normalise to lower case, single spaces and composed accents (NFC)."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


def _language_of_phonemes(examples: Iterable[Example], asked: str | None, base: FrontEnd | None) -> str | None:
    """espeak-ng turns any text into some phonemes, so a corpus in the wrong language would train without an error."""
    language = asked or (base.language if base else ENGLISH)
    rules = language or ENGLISH
    refuse_phonetic_spelling(examples, rules)
    if asked:
        fitting_language(examples, asked)
    elif other := corpus_language(examples, rules):
        otherwise = "" if base else " Or take any script as it is written, with task.front_end=characters."
        raise UserError(
            f"--data: the texts look like {name_of(other)}, and would get the phonemes of {name_of(rules)}. "
            f"Say which they are: task.language={other}, or {rules}.{otherwise}"
        )
    phonemes.espeak_voice(rules)  # an unknown language gives one error here, and not one for each row
    return language
