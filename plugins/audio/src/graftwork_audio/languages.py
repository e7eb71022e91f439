"""Language codes, and detecting the language of texts."""

from __future__ import annotations

import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Annotated

import pydantic

from graftwork import Example, UserError, suggest

__all__ = ["Language", "fitting_language"]

UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese: scripts without spaces."""

log = logging.getLogger("graftwork")

ENGLISH = "en-us"
_DEFAULT_DIALECTS = {
    "en": ENGLISH,
    "fr": "fr-fr",
    "zh": "cmn",
    "zh-cn": "cmn",
    "no": "nb",
    "pt-pt": "pt",
    "en-uk": "en-gb",
}
_ONLY_IN_ESPEAK = ("cmn", "hyw", "nci", "piqd", "py", "qdb", "qya", "sjn")
_ISO_CODES = {"cmn": "zh", "nb": "no"}
_PHONEMES = re.compile(r"[\u02c8\u02cc\u02d0]|\b[A-Z]{1,2} [AEIOU][AEHORWY][012]\b")
"""IPA's marks of stress and length, or ARPAbet's vowels with their stress."""
_IPA_LETTERS = re.compile(r"[\u0250-\u02af]")
"""Some are in the alphabets of Azerbaijani and of African languages too."""
_MIN_MARGIN = 30.0
"""How much more likely another language must be, in nats. Names and loan words seldom account for half of it."""
_MAX_TEXTS = 2000


def _to_code(typed: str) -> str:
    code = typed.strip().lower().replace("_", "-")
    if re.fullmatch(r"[a-z]+(-[a-z0-9]+)*", code) and primary(code) in (*_names(), *_ONLY_IN_ESPEAK):
        is_redundant = code == f"{primary(code)}-{primary(code)}"  # de-de
        return _DEFAULT_DIALECTS.get(code) or (_to_code(primary(code)) if is_redundant else code)
    by_name = {name.lower(): each for each, name in _names().items()}
    hint = f'Write it as "{by_name[code]}".' if code in by_name else suggest(code, ["de", "en-us", "es", "fr", "ru"])
    raise ValueError(f'"{typed}" is not a language code. {hint[:-1]}')


Language = Annotated[str, pydantic.AfterValidator(_to_code)]
"""The type of a setting: a code as espeak-ng has them, such as `de` or `pt-br`."""


def primary(language: str) -> str:
    """The language without its region: `pt` for `pt-br`."""
    return language.partition("-")[0]


def iso_code(language: str) -> str:
    """Convert espeak-ng's code to the one that other libraries use."""
    return _ISO_CODES.get(primary(language), primary(language))


def name_of(language: str) -> str:
    return _names().get(iso_code(language), language)


@functools.cache
def _names() -> Mapping[str, str]:
    from babel import Locale

    return {code: name for code, name in Locale("en").languages.items() if "_" not in code}


def other_language(text: str, language: str) -> str | None:
    """The code of the language that `text` is evidently in, if that is not `language`."""
    if text.isascii() and len(text) < 20 and primary(language) == "en":
        return None  # too short to tell, so do not load the classifier
    import py3langid

    ranked = py3langid.rank(" ".join(re.findall(r"\D+", unicodedata.normalize("NFC", text).lower())))
    (best, score), own = ranked[0], dict(ranked).get(iso_code(language))
    if own is None or "latn" in language or best not in _names() or best == "zxx":
        return None
    return best if score - own > _MIN_MARGIN else None


def has_dotless_i(examples: Iterable[Example]) -> bool:
    """Whether the texts are Turkish or the like. A few names such as İzmir do not make them so."""
    marked = [bool(re.search("[ıİ]", unicodedata.normalize("NFC", example.values["text"]))) for example in examples]
    return sum(marked) >= max(2, len(marked) / 4)


def fitting_language(examples: Iterable[Example], asked: str | None, inherited: str | None = None) -> str | None:
    """For `Task.fit`: `asked` if given; else the base model's language or English, unless the texts differ."""
    language = asked or inherited or ENGLISH
    if not (other := corpus_language(examples, language)):
        return language
    fix = f"If they are, set task.language={other}." if asked else f"Set task.language={other}, to have numbers spoken."
    log.warning("--data: the texts look like %s, not %s. %s", name_of(other), name_of(language), fix)
    return asked


def corpus_language(examples: Iterable[Example], language: str) -> str | None:
    """The corpus's language, if it is clearly not `language`. If only a few texts are foreign, warn about them."""
    texts: dict[str, str] = {}
    for example in examples:
        if len(texts) < _MAX_TEXTS:
            texts.setdefault(example.values["text"], example.place)
    if other := other_language(" ".join(texts)[:20_000], language):
        return other
    foreign = [(text, other) for text in texts if len(text) >= 6 and (other := other_language(text, language))]
    if foreign:
        text, other = foreign[0]
        log.warning(
            '%s: "%s" looks like %s, and would be read as %s. Such texts: %s of %s. Respell or remove them.',
            *(texts[text], text[:40], name_of(other), name_of(language), f"{len(foreign):,}", f"{len(texts):,}"),
        )
    return None


def refuse_phonetic_spelling(examples: Iterable[Example], language: str) -> None:
    """espeak-ng would read out the name of each phonetic symbol, and the run would train without an error."""
    count, phonetic = 0, []
    for example in examples:
        count += 1
        text = example.values["text"]
        if _PHONEMES.search(text) or (primary(language) == "en" and _IPA_LETTERS.search(text)):
            phonetic.append(example)
    if not phonetic:
        return
    message = (
        f'{phonetic[0].place}: "{phonetic[0].values["text"][:40]}" is written with phonetic symbols, and '
        f"task.front_end=phonemes reads only ordinary spelling. Such texts: {len(phonetic):,} of {count:,}."
    )
    if len(phonetic) > count / 10:
        raise UserError(f"{message} Set task.front_end=ipa, or task.front_end=characters for other symbols.")
    log.warning("%s Respell or remove them.", message)
