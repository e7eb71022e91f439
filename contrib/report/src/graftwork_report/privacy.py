"""Keeps private things out of a page that may be shared: folder names, secrets, and files outside the run."""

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


def shareable(value: Any, secret_names: re.Pattern[str] | None = None, is_secret: bool = False) -> Any:
    """Apply `shareable_text` to each text in a JSON value, and hide those below a key that matches `secret_names`.

    Only texts are hidden, so that a number such as `max_tokens` still shows.
    """
    if isinstance(value, str):
        return HIDDEN if is_secret and value else shareable_text(value)
    if isinstance(value, list):
        return [shareable(entry, secret_names, is_secret) for entry in value]
    if not isinstance(value, dict):
        return value
    shown = {}
    for name, entry in value.items():
        has_secret_name = bool(secret_names and secret_names.search(name))
        shown[shareable_text(name)] = shareable(entry, secret_names, is_secret or has_secret_name)
    return shown


def shareable_settings(settings: Any) -> Any:
    return shareable(settings, _SECRET_NAME)


class Folder:
    """A folder that the user named. It may be someone else's, so links out of it are read only with `follow_links`.

    This applies the rule of `Source.walk` to single files, without walking the folder.
    """

    def __init__(self, path: Path, follow_links: bool = False) -> None:
        self.path, self._follow_links = path, follow_links

    def leads_outside(self, file: Path) -> bool:
        """Whether the path passes through a link that leaves the folder or ends at a hidden file."""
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
