"""Notation that is not read out as it is written: Markdown's emphasis, and Roman numerals."""

from __future__ import annotations

import itertools
import re

_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,2}|`|~~)(?=[^\s*_])(.{1,500}?)(?<=\S)\1(?![\w*])")
_HEADING = re.compile(r"^ *#{1,6} +", re.MULTILINE)
_ROMAN = r"(?=[IVXLC])(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})\b(?<=[IVXLC])"
_NUMBERED = re.compile(
    r"\b(?P<what>(?:Chapter|Part|Book|Volume|Act|Scene|Section|Article|Phase|World War|Kapitel|Teil|Band|Chapitre|Tome|"
    rf"Acte|Capítulo|Capitolo|Parte|Hoofdstuk|Deel) )(?P<numeral>{_ROMAN})(?!['’]\w)",
    re.IGNORECASE,
)
_RULER = re.compile(rf"\b(?P<what>[A-Z][a-z]+ )(?=[IVX]{{2}})(?P<numeral>{_ROMAN})")
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}


def without_markdown(text: str) -> str:
    return _EMPHASIS.sub(r"\2", _HEADING.sub("", text))


def with_arabic_numerals(text: str, language: str) -> str:
    """Chapter IV becomes Chapter 4, and in English, Henry VIII becomes Henry the 8th."""

    def numbered(match: re.Match[str]) -> str:
        is_pronoun = match["numeral"] == "I" and not match["what"].istitle()  # the book I read
        if is_pronoun or not match["numeral"].isupper():
            return match[0]
        return f"{match['what']}{_value(match['numeral'])}"

    text = _NUMBERED.sub(numbered, text)
    if language == "en":
        text = _RULER.sub(lambda match: f"{match['what']}the {_value(match['numeral'])}th", text)
    return text


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral]
    return sum(-value if value < following else value for value, following in itertools.pairwise([*values, 0]))
