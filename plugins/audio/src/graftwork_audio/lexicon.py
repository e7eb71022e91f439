"""A user's lexicon: words, each with another spelling or with its [[phonemes]]."""

from __future__ import annotations

import functools
import re
import unicodedata
from pathlib import Path

import pydantic

from graftwork import Settings, Source, UserError, setting
from graftwork_audio.languages import UNSPACED

__all__ = ["LexiconOptions", "read_lexicon", "refuse_phonemes", "respell"]

INLINE_PHONEMES = re.compile(r"\[\[([^\[\]]*)\]\]")
_ENTRY = re.compile(r"\s*(?P<written>[^=\t]*[^=\s])\s*[=\t]\s*(?P<said>\S.*?)\s*")
_MAX_ENTRIES = 10_000


class LexiconOptions(Settings):
    """A base class for a speech task's `PredictOptions`."""

    lexicon: Path | None = setting(
        None, "A file of pronunciations, with lines such as `SQL = sequel` or `Nguyen = [[wˈɪn]]`."
    )

    @pydantic.field_validator("lexicon")
    @classmethod
    def _is_readable(cls, path: Path | None) -> Path | None:
        if path is not None:
            path = path.expanduser().absolute()
            read_lexicon(path)
        return path


def read_lexicon(path: Path) -> dict[str, str]:
    """The pronunciation of each word or phrase. The file is read again once it has changed."""
    if not path.is_file():
        raise UserError("there is no such file. Check the path.", place=f"lexicon={path}")
    return _read(path, path.stat().st_mtime_ns)


def respell(text: str, path: Path | None) -> str:
    """Replace whole words. An entry in lower case matches any case, and one with a capital only itself."""
    entries = read_lexicon(path) if path else {}
    if not entries:
        return text

    def replacement(match: re.Match[str]) -> str:
        written = _normalised(match[0])
        return entries.get(written) or entries.get(written.lower()) or match[0]

    return _pattern(tuple(entries)).sub(replacement, unicodedata.normalize("NFC", text))


def refuse_phonemes(text: str) -> None:
    """For a model that reads letters: a `UserError`, without a place, if the text has [[phonemes]]."""
    if found := INLINE_PHONEMES.search(text):
        raise UserError(f"{found[0][:60]} is phonemes, and this voice reads letters. Spell the word as it sounds.")


@functools.lru_cache(maxsize=2)
def _read(path: Path, modified: int) -> dict[str, str]:
    entries: dict[str, str] = {}
    for number, line in enumerate(Source(path).text().splitlines(), start=1):
        place = f"{path}:{number}"
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if not (entry := _ENTRY.fullmatch(line)):
            raise UserError("this is not an entry. Write it as `SQL = sequel` or `Nguyen = [[wˈɪn]]`.", place=place)
        written = _normalised(entry["written"])
        if entries.setdefault(written, entry["said"]) != entry["said"]:
            raise UserError(f'"{written}" has another entry above. Keep one of them.', place=place)
        if len(entries) > _MAX_ENTRIES:
            raise UserError(
                f"a lexicon may have {_MAX_ENTRIES:,} entries. Keep those that are mispronounced.", place=place
            )
    return entries


@functools.lru_cache(maxsize=2)
def _pattern(entries: tuple[str, ...]) -> re.Pattern[str]:
    """Phonemes and tags in the text match first, so that nothing inside them is replaced."""
    choices = []
    for entry in sorted(entries, key=len, reverse=True):
        choice = r"\s+".join(map(re.escape, entry.split())).replace("'", "['’]")
        choices.append(f"(?i:{choice})" if entry.islower() else choice)
    edge = rf"[^\W{UNSPACED}]"
    return re.compile(rf"{INLINE_PHONEMES.pattern}|<break[^<>]*>|(?<!{edge})(?:{'|'.join(choices)})(?!{edge})")


def _normalised(written: str) -> str:
    return " ".join(unicodedata.normalize("NFC", written).replace("’", "'").split())
