"""What a voice trained on characters says for digits and signs, which Piper and sherpa-onnx send as written."""

from __future__ import annotations

import logging
import string

from graftwork import UserError
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.text import FrontEnd

log = logging.getLogger("graftwork")

GAP = "\0"
"""Marks both sides of a word that is spoken for a digit or a sign. Between two letters it becomes a space."""
POINTS, MINUS_SIGNS = ".,", "-−"
_SIGNS = "%&$€£¥₹₽₺"


def readings(front_end: FrontEnd, language: str | None) -> dict[str, str]:
    """The symbols that `predict` says for each digit and sign that the training data did not have.

    Keys such as "7.7" and "-7" stand for their sign in that position.
    """

    def spelled(text: str) -> str:
        return front_end.spell(spoken_form(text, language) if language else text)

    def said(words: str) -> str:
        if not any(map(str.isalpha, words)):
            return ""
        try:
            spelling, _ = with_known_symbols(words, front_end.symbols[1:])
        except UserError:
            return ""
        return GAP + spelling.replace(" ", GAP) + GAP

    def said_for_sign(text: str) -> str:
        return said(spelled(text).replace(spelled("7"), " "))

    digits_of_all_scripts = filter(str.isdecimal, map(chr, range(0x10000)))
    found = {digit: said(spelled(str(int(digit)))) for digit in front_end.unknown(digits_of_all_scripts)}
    found |= {sign: said_for_sign(f"7{sign}") for sign in front_end.unknown(_SIGNS)}
    in_numbers = [f"7{point}7" for point in POINTS] + [f"{sign}7" for sign in MINUS_SIGNS]
    found |= {text: said_for_sign(text) for text in in_numbers}

    if unsaid := [digit for digit in front_end.unknown(string.digits) if not found[digit]]:
        cause = "its training data lacks the letters of their names" if language else "the run has no language"
        fix = "Write numbers as words in the texts that you give it"
        log.warning(
            "This voice will skip the digits %s, because %s. %s.",
            " ".join(unsaid),
            cause,
            fix if language else f"{fix}, or export with language=CODE",
        )
    elif language:
        log.info('This voice reads characters, so it says numbers digit by digit: "123" as "1 2 3".')
    # A symbol without an entry is missing from the runtime's table, so the runtime warns when a text has it.
    return {text: spelling for text, spelling in found.items() if spelling}
