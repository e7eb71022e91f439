"""Which fields of the documents an index stores. Whoever can search it gets them back with each hit."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from graftwork import UserError, suggest

log = logging.getLogger("graftwork")

_ALWAYS_STORED = ("id", "title", "text", "source")
_SECRET = re.compile(
    r"pass_?(word|wort|wd|phrase|code)|kennwort|mot_de_passe|contraseña"
    r"|secret(?!ar)|credential|authorization|token$|social_?security|connection_?string"
    r"|(api|access|private|license|ssh|encryption)_?key|credit_?card|card_?number|session_?id"
    r"|pwd|(^|_)(pw|ssn|cvv|otp|iban)($|_)|(^|_)(pass|pin|cookie)$"
)
_LISTED = 30


class FieldChoice:
    def __init__(self, chosen: Sequence[str] | None) -> None:
        """Without `chosen`, every field is stored unless its name suggests a secret."""
        self._chosen = None if chosen is None else {_normalise(name) for name in chosen}
        self._seen: set[str] = set()
        self._secret: set[str] = set()

    def select(self, passage_id: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        # Updates need to know a passage's file. A user's own column named `file` is like any other.
        needed = ("source", "file") if passage_id.startswith(f"{fields.get('file')}#") else ("source",)
        self._seen.update(fields)
        selected = {}
        for name, value in fields.items():
            if name in needed or _normalise(name) in (self._chosen or ()):
                selected[name] = value
            elif self._chosen is None or _group(name) in self._chosen:
                if _holds_secret({name: value}):
                    self._secret.add(name)
                else:
                    selected[name] = value
        return selected

    def require_known(self, given: Sequence[str]) -> None:
        known = {*_ALWAYS_STORED, *map(_normalise, self._seen), *map(_group, self._seen)}
        for name in given:
            if _normalise(name) not in known:
                raise UserError(f"--fields {name}: no document has this field. {suggest(name, self._seen)}")

    def report(self, stored: Collection[str]) -> None:
        log.info("Fields stored, and returned with each hit: %s. Choose them with --fields.", _listed(stored))
        if self._secret:
            log.warning(
                "Not stored, as they look like secrets: %s. Name one in --fields to store it.", _listed(self._secret)
            )


@functools.lru_cache(maxsize=4096)
def _normalise(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower())


@functools.lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    with_spaces = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # userPwd
    return any(_SECRET.search(_normalise(spelling)) for spelling in (name, with_spaces))


def _group(name: str) -> str:
    """The outer field's name: `metadata` for `metadata.year`."""
    return _normalise(name.partition(".")[0])


def _holds_secret(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_is_secret(str(name)) or _holds_secret(inner) for name, inner in value.items())
    return isinstance(value, list) and any(map(_holds_secret, value))


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(sorted(names)[:_LISTED]) + more
