"""Words with their phonemes, for sherpa-onnx 2, which has no espeak-ng."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from graftwork import UserError
from graftwork_audio.text import FrontEnd

log = logging.getLogger("graftwork")

COMMON_WORDS = 80_000
_NUMBERS = 2100  # with the years
_WORD = re.compile(r"[^\s\d.,;:!?|#]+")
_FOLLOWING = "tom"
"""Each word is phonemised with this one after it. Alone it would get sentence stress, and "a" would be the letter."""


def lexicon(front_end: FrontEnd, own_words: Sequence[str], entries: Mapping[str, str]) -> str:
    """Lines of `word || p h o n e m e s`. `entries` are those of the user's lexicon."""
    respelled = {word.lower(): said for word, said in entries.items() if " " not in word}
    common = _common_words((front_end.language or "en").partition("-")[0])
    words = dict.fromkeys([*respelled, *map(str.lower, own_words), *common, *map(str, range(_NUMBERS))])
    log.info("Writing the phonemes of %s words.", f"{len(words):,}")
    ending, lines = " " + front_end.spell(_FOLLOWING), []
    for word in words:
        said = respelled.get(word, word)
        spelling = front_end.spell(f"{said} {_FOLLOWING}")
        spelling = spelling.removesuffix(ending) if spelling.endswith(ending) else front_end.spell(said)
        if sounds := " ".join(spelling.replace(" ", "")):
            lines.append(f"{word} || {sounds}\n")
    return "".join(lines)


def _common_words(language: str) -> Iterator[str]:
    try:
        import wordfreq
    except ImportError as error:
        raise UserError(
            '--format sherpa-onnx needs an extra. Run `graftwork install "matcha[sherpa-onnx]"`.'
        ) from error
    if language not in wordfreq.available_languages():
        log.warning(
            "There is no list of common words for the language %s, so lexicon.txt has only numbers and words=[…]. "
            "Give sherpa-onnx 2 the phonemes of a text, or use sherpa-onnx 1.",
            language,
        )
        return
    for word in filter(_WORD.fullmatch, wordfreq.top_n_list(language, COMMON_WORDS)):
        # wordfreq's list is case-folded (ß is ss, and ς is σ), while sherpa-onnx only converts words to lower case.
        yield from (word, word.replace("'", "’"), re.sub("σ$", "ς", word))
        if language == "de":
            yield word.replace("ss", "ß")
