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
_AFTER_A_NAME = {"St.": "street", "Dr.": "drive"}
"""English: Main St., but St. Paul."""


def expand_abbreviations(text: str, language: str) -> str:
    if language not in _WORDS:
        return text
    words = _WORDS[language]

    def expand(match: re.Match[str]) -> str:
        short, before, after = match[0].replace(" ", ""), text[: match.start()].split(), text[match.end() :].strip()
        said = words.get(short) or words[short[0].lower() + short[1:]]
        follows_name = bool(before) and (before[-1][0].isupper() or before[-1][0].isdigit())
        if language == "en" and follows_name and not after[:1].isupper():
            said = _AFTER_A_NAME.get(short, said)
        ends_sentence = short.endswith(".") and not any(map(str.isalnum, after[:40]))
        return said + ("." if ends_sentence else " " if text[match.end() : match.end() + 1].isalnum() else "")

    text = _pattern(language).sub(expand, text)
    return re.sub(r"\bNo\. ?(?=\d)", "number ", text) if language == "en" else text


@functools.cache
def _pattern(language: str) -> re.Pattern[str]:
    """With a capital at the start of a sentence, and spaces after inner dots: Z. B."""
    forms = {form for short in _WORDS[language] for form in (short, short[0].upper() + short[1:])}
    patterns = [
        re.escape(form[:-1]).replace(r"\.", r"\. ?") + (r"\." if form[-1] == "." else rf"{re.escape(form[-1])}(?!\w)")
        for form in sorted(forms, key=lambda form: (-len(form), form))
    ]
    return re.compile(rf"(?<![\w.])(?:{'|'.join(patterns)})")
