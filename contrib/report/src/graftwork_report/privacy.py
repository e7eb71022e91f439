"""What stays out of a page that is passed on: this machine's folders, secrets, and files outside the run."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Any

log = logging.getLogger("graftwork")

HIDDEN = "(hidden)"

# The folders of a path that starts a word: /home/ann/, ~/, ../, file:///srv/, C:\Users\ or \\server\.
_START = r"""(?:^|(?<=[\s"'`(\[{=:,;]))"""
_NAME = r"""[^\s/\\"](?:[^\n/\\"]*[^\s/\\"'`(\[{=:~])?(?<!\s\.\.)"""  # with spaces, but not up to the next path
_FOLDERS = re.compile(rf"{_START}(?:(?:file://|~|\.\.)?/|[A-Za-z]:[\\/]|\\\\)(?:{_NAME}[\\/])+(?=\.?[^\s.,;:!?)])")
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)\S+")
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|(api.?keys|key|token|auth|authorization|cookie|pwd)$", re.IGNORECASE
)


def shareable_text(text: str) -> str:
    """`/home/ann/my data/a.csv:3` becomes `…/a.csv:3`, and a URL loses its login and its query."""
    text = _URL_LOGIN.sub(HIDDEN, text)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", text)
    return _FOLDERS.sub("…/", text)


def shareable(value: Any) -> Any:
    """A JSON value, with `shareable_text` applied to each text in it."""
    if isinstance(value, dict):
        return {shareable_text(name): shareable(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [shareable(entry) for entry in value]
    return shareable_text(value) if isinstance(value, str) else value


def shareable_settings(settings: Any) -> Any:
    return shareable(_without_secrets(settings, is_secret=False))


def _without_secrets(value: Any, is_secret: bool) -> Any:
    """Only texts are hidden, so that a number such as `max_tokens` still shows."""
    if isinstance(value, dict):
        return {
            name: _without_secrets(entry, is_secret or bool(_SECRET_NAME.search(name))) for name, entry in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(entry, is_secret) for entry in value]
    return HIDDEN if is_secret and isinstance(value, str) and value else value


class Folder:
    """A folder that the user named. It may be someone else's, so a link out of it is read only with `follow_links`.

    That is the rule of `Source.walk`, for a reader that knows which few files it wants.
    """

    def __init__(self, path: Path, follow_links: bool = False) -> None:
        self.path, self._follow_links = path, follow_links

    def leads_outside(self, file: Path) -> bool:
        """Whether a link that is not to be followed leads from this file out of the folder, or to a hidden file."""
        if self._follow_links:
            return False
        top, target = Path(os.path.realpath(self.path)), Path(os.path.realpath(file))
        if target == top / file.relative_to(self.path):
            return False
        return not target.is_relative_to(top) or any(part.startswith(".") for part in target.relative_to(top).parts)

    def may_read(self, file: Path) -> bool:
        if self.leads_outside(file):
            log.warning("Skipped %s: a link leads out of %s. Read it with `report --follow-links`.", file, self.path)
            return False
        return True
