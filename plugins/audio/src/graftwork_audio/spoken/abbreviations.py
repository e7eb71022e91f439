"""The commonest abbreviations of a few languages. espeak-ng spells most of them out letter by letter."""

from __future__ import annotations

import functools
import re

_WORDS = {
    "en": {
        "Mr.": "mister", "Mrs.": "missus", "Ms.": "miz", "Dr.": "doctor", "Prof.": "professor", "Jr.": "junior",
        "Sr.": "senior", "St.": "saint", "Mt.": "mount", "Ft.": "fort", "Ave.": "avenue", "Rd.": "road",
        "Blvd.": "boulevard", "Co.": "company", "Ltd.": "limited", "Inc.": "incorporated", "Dept.": "department",
        "Gen.": "general", "Col.": "colonel", "Capt.": "captain", "Lt.": "lieutenant", "Sgt.": "sergeant",
        "Rev.": "reverend", "Hon.": "honorable", "Esq.": "esquire", "vs.": "versus", "etc.": "et cetera",
        "e.g.": "for example", "i.e.": "that is", "approx.": "approximately",
    },
    "de": {
        "z.B.": "zum Beispiel", "d.h.": "das heißt", "u.a.": "unter anderem", "usw.": "und so weiter",
        "bzw.": "beziehungsweise", "ca.": "circa", "evtl.": "eventuell", "ggf.": "gegebenenfalls", "Dr.": "Doktor",
        "Prof.": "Professor", "Nr.": "Nummer", "Str.": "Straße", "St.": "Sankt", "Mio.": "Millionen",
        "Mrd.": "Milliarden", "inkl.": "inklusive", "v.Chr.": "vor Christus", "n.Chr.": "nach Christus",
    },
    "es": {
        "Sr.": "señor", "Sra.": "señora", "Srta.": "señorita", "Dr.": "doctor", "Dra.": "doctora", "Ud.": "usted",
        "Uds.": "ustedes", "etc.": "etcétera", "p.ej.": "por ejemplo", "EE.UU.": "Estados Unidos",
    },
    "fr": {
        "M.": "monsieur", "Mme": "madame", "Mlle": "mademoiselle", "Dr": "docteur", "etc.": "et cetera",
        "p.ex.": "par exemple", "n°": "numéro",
    },
    "it": {"Sig.": "signor", "Dott.": "dottor", "Prof.": "professor", "ecc.": "eccetera"},
    "nl": {"bijv.": "bijvoorbeeld", "enz.": "enzovoort", "dhr.": "de heer", "mevr.": "mevrouw", "o.a.": "onder andere"},
    "pt": {"Sr.": "senhor", "Sra.": "senhora", "Dr.": "doutor", "Dra.": "doutora", "etc.": "et cetera"},
}  # fmt: skip
_OPENING_WORDS = "Ask Call See Tell Meet Visit Thank Dear Then When But And If With To For Did Is Was Yesterday Today"
_AFTER_A_NAME = {"St.": "street", "Dr.": "drive"}
"""English: Main St., but St. Paul."""
_SENTENCE_START = re.compile(
    r"(?:The|A|An|It|He|She|We|They|I|You|This|That|There|Then|But|And|In|Our|My|His|Her)\b(?!\.)"
)
_TITLES = "Mr. Mrs. Ms. Dr. Prof. Sr. Sra. Srta. Dra. M. Sig. Dott. dhr. mevr. Dhr. Mevr. Nr. Capt. Lt. Sgt. Rev. Mt."
"""No sentence ends with these, in the languages that list them."""


def ends_with_title(text: str, language: str) -> bool:
    last = "".join(text.split()[-1:]).lstrip("(\"'“‘«")
    words = _WORDS.get(language, ())
    is_ambiguous = language == "en" and last in ("Dr.", "Sr.")  # also drive and senior, which pysbd tells apart
    return (last in words or last.lower() in words) and last in _TITLES.split() and not is_ambiguous


def _follows_name(before: list[str]) -> bool:
    """Whether these words end in a name. A sentence's first word need not be one, as in "Ask Dr. van Dijk"."""
    if not before or not before[-1][-1].isalnum():
        return False
    is_first = len(before) == 1 or before[-2].endswith((".", "!", "?"))
    return before[-1][0].isdigit() or (
        before[-1][0].isupper() and not (is_first and before[-1] in _OPENING_WORDS.split())
    )


def expand_abbreviations(text: str, language: str) -> str:
    if language not in _WORDS:
        return text
    words = _WORDS[language]

    def expand(match: re.Match[str]) -> str:
        short, before, after = match[0].replace(" ", ""), text[: match.start()].split(), text[match.end() :].strip()
        said = words.get(short) or words[short[0].lower() + short[1:]]
        ends_sentence = short.endswith(".") and not any(map(str.isalnum, after[:40]))
        if language == "en" and short in _AFTER_A_NAME and _follows_name(before):
            starts_sentence = bool(_SENTENCE_START.match(after))
            if starts_sentence or not after[:1].isupper():
                said, ends_sentence = _AFTER_A_NAME[short], ends_sentence or starts_sentence
        if ends_sentence:
            return f"{said}."
        return f"{said} " if text[match.end() : match.end() + 1].isalnum() else said

    text = _pattern(language).sub(expand, text)
    return re.sub(r"\bNo\. ?(?=\d)", "number ", text) if language == "en" else text


@functools.cache
def _pattern(language: str) -> re.Pattern[str]:
    """Match the abbreviations, also with a leading capital or with spaces after inner dots, as in Z. B."""
    forms = {form for short in _WORDS[language] for form in (short, short[0].upper() + short[1:])}
    patterns = [
        re.escape(form[:-1]).replace(r"\.", r"\. ?") + (r"\." if form[-1] == "." else rf"{re.escape(form[-1])}(?!\w)")
        for form in sorted(forms, key=lambda form: (-len(form), form))
    ]
    return re.compile(rf"(?<![\w.])(?:{'|'.join(patterns)})")
