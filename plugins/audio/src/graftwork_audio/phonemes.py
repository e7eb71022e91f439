"""Phonemes by espeak-ng, written as Piper writes them, so that an exported voice gets the input it was trained on."""

from __future__ import annotations

import functools
import logging
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from graftwork import UserError, suggest
from graftwork_audio import espeak_library
from graftwork_audio.languages import ENGLISH, primary

__all__ = ["espeak_data", "espeak_voice", "punctuated_phonemes"]

_LOCK = threading.Lock()  # espeak-ng keeps its state in globals
_CLAUSE_END = re.compile(r"""[,;:.!?।؟،]+["'”“’»«)\]]*(?:\s+|$)|[，；：。！？、]\s*|\s+[–—]\s+|…\s*""")
_MARKS = str.maketrans("，、،；：。।！？؟–—…", ",,,;:..!??;;,")

_PIPER_REWRITES = {
    "de": [(r"\?\?", "ʊɐ"), ("y(?!ː)", "ʏ"), (r"(?<=[bdfɡkptvʃ])ɾ", "r")],
    "en": [("oː(?=ɹ)", "ɔː")],
}
"""Piper bundles an unreleased espeak-ng. These patterns rewrite the output of version 1.52 where it differs."""
SILENT = {"de": "ʲ", "en": "ʲ"}
"""For each language, a mark that only newer versions write and that carries no information for a model."""

_MATCHA_ABBREVIATIONS = {
    "mrs": "misess", "mr": "mister", "dr": "doctor", "drs": "doctors", "st": "saint", "co": "company",
    "jr": "junior", "maj": "major", "gen": "general", "rev": "reverend", "lt": "lieutenant", "hon": "honorable",
    "sgt": "sergeant", "capt": "captain", "esq": "esquire", "ltd": "limited", "col": "colonel", "ft": "fort",
}  # fmt: skip


def phonemes(text: str, language: str) -> str:
    """IPA with stress, a code point for each accent, and the mark that ends each clause."""
    espeak, clauses, start = _espeak(language), [], 0
    text = _without_control_codes(text)
    if text.isupper() and " " in text:  # a transcript in capitals, in which IT and US are not abbreviations
        text = text.lower()
    for end in [*_CLAUSE_END.finditer(text), None]:
        clause, start = (text[start : end.end()], end.end()) if end else (text[start:], start)
        with _LOCK:
            sounds = re.sub(r"\([^)]*\)|_", "", espeak.text_to_phonemes(clause))  # (en) marks a foreign word
        for pattern, replacement in _PIPER_REWRITES.get(primary(language), ()):
            sounds = re.sub(pattern, replacement, sounds)
        if sounds := sounds.strip().replace(SILENT.get(primary(language), ""), ""):
            clauses.append(sounds + (end[0].strip()[0].translate(_MARKS) if end else ""))
    return unicodedata.normalize("NFD", " ".join(" ".join(clauses).split()))


def matcha_phonemes(text: str) -> str:
    """Matcha-TTS's english_cleaners2: for its checkpoints, and for runs that store no language."""
    _espeak(ENGLISH)  # raises the error that says which extra to install
    from unidecode import unidecode

    pattern = rf"\b({'|'.join(_MATCHA_ABBREVIATIONS)})\."
    plain = re.sub(pattern, lambda match: _MATCHA_ABBREVIATIONS[match[1]], unidecode(text).lower())
    return " ".join(re.sub(r"[()\[\]{}]", "", punctuated_phonemes(plain, ENGLISH)).split())


def punctuated_phonemes(text: str, language: str) -> str:
    """IPA with stress and all punctuation, exactly as phonemizer writes it, for models that learned that."""
    backend, plain = _backend(language), _without_control_codes(text)
    with _LOCK:
        sounds = " ".join(backend.phonemize([plain], strip=True)) if plain else ""
    return " ".join(sounds.split())


def espeak_voice(language: str) -> str:
    """The name of the language's file in espeak-ng, by which other programs ask for it: `fr` for `fr-fr`."""
    return _file_name(_espeak(language).voice)


def espeak_data(language: str) -> Path:
    """The folder espeak-ng-data, for a program that ships the library without its data."""
    return Path(_espeak(language).data_path)


def _file_name(voice: Any) -> str:
    return str(voice.identifier).replace("\\", "/").rpartition("/")[2].lower()


def _without_control_codes(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f]", " ", text).split())  # espeak reads control codes as commands


@functools.cache
def _espeak(language: str) -> Any:
    with _bundled_espeak():
        from phonemizer.backend.espeak.wrapper import EspeakWrapper

        espeak = EspeakWrapper()
    voices = espeak.available_voices()
    known = {_file_name(voice): voice.language for voice in voices}  # Piper's voices say `en` for `en-gb`
    known |= {voice.language.lower(): voice.language for voice in voices}
    if language not in known:
        raise UserError(
            f"task.language={language}: espeak-ng has no such language. {suggest(language, known)} "
            "A new run can do without phonemes: task.front_end=characters."
        )
    espeak.set_voice(known[language])
    return espeak


@functools.cache
def _backend(language: str) -> Any:
    voice = _espeak(language).voice.language
    from phonemizer.backend import EspeakBackend

    quiet = logging.Logger("phonemizer", logging.CRITICAL)  # it warns whenever espeak joins two words
    options = {"preserve_punctuation": True, "with_stress": True, "language_switch": "remove-flags"}
    with _bundled_espeak():
        return EspeakBackend(voice, logger=quiet, **options)


@contextmanager
def _bundled_espeak() -> Iterator[None]:
    """phonemizer takes the library's location from its class, which the host program may use too."""
    library, data = espeak_library.locate()
    from phonemizer.backend.espeak.wrapper import EspeakWrapper

    with _LOCK, mock.patch.multiple(EspeakWrapper, _ESPEAK_LIBRARY=library, _ESPEAK_DATA_PATH=data):
        yield
