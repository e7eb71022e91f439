"""Keeps API keys and passwords out of a run.

A checkpoint needs the text that training produces, such as the name of a phase. It does not need the text that the
module started with, because the module that resumes the run starts with it too. Such initial text is therefore stored
as a hash. So is text whose name suggests a secret, such as a token that a hook renews, and any text that contains such
a secret.
"""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from graftwork_lightning.values import HASHED_TEXT, digest, map_texts

log = logging.getLogger("graftwork")

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|cookie|(api|access)_?keys?|(?<![a-z])(auth|pwd|pin|dsn)(?![a-z])"
    r"|(?<!_to_)(key|token)\]?$",
    re.IGNORECASE,
)
_MIN_SECRET_LENGTH = 8
"""Shorter secrets are not searched for inside other text, where they could occur by chance."""


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def hashed(value: Any) -> str:
    return f"#{digest(value)}"


def without_secrets(hparams: Any) -> Any:
    """A copy of the hyperparameters in which secrets are replaced by hashes."""
    if not isinstance(hparams, Mapping):
        return without_secrets(vars(hparams)) if hasattr(hparams, "__dict__") else hparams
    shown = {}
    for name, value in hparams.items():
        if is_secret(str(name)):
            shown[name] = hashed(repr(value))
        else:
            shown[name] = without_secrets(value) if isinstance(value, Mapping) else value
    return shown


def ignored_arguments(module: Any) -> set[str]:
    """The arguments of `__init__` that `save_hyperparameters` was told to leave out."""
    if not hasattr(module, "_hparams_initial"):
        return set()
    return inspect.signature(type(module).__init__).parameters.keys() - module._hparams.keys()


def texts_in(attributes: Mapping[str, Any]) -> dict[str, str]:
    """All texts in the encoded attributes, by path, such as `self.headers[Authorization]`."""
    found: dict[str, str] = {}
    for name, value in attributes.items():
        map_texts(value, name, found.setdefault)
    return found


def secrets_in(attributes: Mapping[str, Any], ignored: Collection[str]) -> set[str]:
    return {
        text
        for place, text in texts_in(attributes).items()
        if is_secret(place) or place.removeprefix("self.").lstrip("_") in ignored
    }


def conceal(attributes: Mapping[str, Any], given: Collection[str], secrets: Collection[str]) -> dict[str, Any]:
    """The encoded attributes, with a hash in place of each text that may not be stored."""
    parts = [secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH]

    def stored(place: str, text: str) -> Any:
        is_private = text in given or text in secrets or any(part in text for part in parts)
        return [HASHED_TEXT, digest(text)] if text and is_private else text

    return {name: map_texts(value, name, stored) for name, value in attributes.items()}


def reveal(stored: Mapping[str, Any], given: Collection[str], now: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `conceal`. If no known text has the stored hash, as after a key was replaced, keep the current value."""
    by_hash = {digest(text): text for text in given}
    by_place = texts_in(now)
    lost = set()

    def original(place: str, text: Any) -> Any:
        if isinstance(text, str):
            return text
        if text[1] not in by_hash:
            lost.add(place.partition("[")[0])
        return by_hash.get(text[1], by_place.get(place))

    revealed = {name: map_texts(value, name, original) for name, value in stored.items()}
    if lost:
        log.warning(
            "The checkpoint has only a hash of the text in %s, as it may be secret, so that text is not restored. "
            "If it is not a secret and training needs it, save it in on_save_checkpoint.",
            ", ".join(sorted(lost)),
        )
    return {name: value for name, value in revealed.items() if value is not None or stored[name] is None}
