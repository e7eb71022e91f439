"""What a corpus's texts show of their language, as far as a front end depends on it."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterable

from graftwork import Example, UserError

log = logging.getLogger("graftwork")

_PHONEMES = re.compile(r"[\u0250-\u02af\u02c8\u02cc\u02d0]|\b[A-Z]{1,2} [AEIOU][AEHORWY][012]\b")
"""IPA's own letters and marks, or ARPAbet's vowels with their stress."""
_COMMON_WORDS = {
    "the", "and", "of", "to", "you", "that", "it", "with", "this", "for", "have", "not",
    "but", "they", "what", "his", "her", "she", "are", "were", "from", "there", "would",
}  # fmt: skip
"""About a fifth of English prose, and next to nothing of other languages'."""


def has_dotless_i(examples: Iterable[Example]) -> bool:
    """Whether the texts are Turkish or the like. A few names such as İzmir do not make them so."""
    count = marked = 0
    for example in examples:
        count += 1
        if re.search("[ıİ]", unicodedata.normalize("NFC", example.values["text"])):
            marked += 1
    return marked >= max(2, count / 4)


def require_english(examples: Iterable[Example], has_base: bool) -> None:
    """English rules make some phonemes of any text, so a corpus in another language would train without a fault."""
    fix = "Set task.front_end=characters, which takes any script as it is written."
    if has_base:
        fix = "The base has learned English phonemes. Train without it, with task.front_end=characters."
    count = words = common = 0
    foreign: list[tuple[Example, str]] = []
    accented: list[str] = []
    for example in examples:
        text = unicodedata.normalize("NFC", example.values["text"])
        count += 1
        if cause := _not_english_spelling(text):
            foreign.append((example, cause))
        for word in re.findall(r"[^\W\d_]+", text.lower()):
            words += 1
            if word in _COMMON_WORDS:
                common += 1
            elif not word.isascii():
                accented.append(word)

    reads = "and task.front_end=phonemes reads only English spelling"
    lacks_common_words = common < 0.03 * words
    if foreign:
        example, cause = foreign[0]
        message = (
            f'{example.place}: "{example.values["text"][:40]}" is {cause}, {reads}. '
            f"Such texts: {len(foreign):,} of {count:,}."
        )
        if len(foreign) > count / 10:
            raise UserError(f"{message} {fix}")
        log.warning("%s Respell or remove them.", message)
    elif lacks_common_words and len(accented) > 0.03 * words and len(set(accented)) > 1:
        shown = ", ".join(list(dict.fromkeys(accented))[:3])
        raise UserError(f"--data: the texts, with words such as {shown}, are not English, {reads}. {fix}")
    elif lacks_common_words and words >= max(30, 3 * count):  # sentences; a list of words has no "the" either
        log.warning("--data: the texts do not look English, %s. If they are not: %s", reads, fix)


def _not_english_spelling(text: str) -> str | None:
    if _PHONEMES.search(text):
        return "written with phonetic symbols"
    letters = [letter for letter in text if letter.isalpha()]
    other = sum(not (letter.isascii() or "LATIN" in unicodedata.name(letter, "")) for letter in letters)
    if other > len(letters) / 4:
        return "in another script than Latin"
    return None
