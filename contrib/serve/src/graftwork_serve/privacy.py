"""Keeps the server's folder names out of the messages that clients get."""

from __future__ import annotations

import re

# The folders of a path that starts a word: /home/ann/, ~/, ../, file:///srv/, C:\Users\ or \\server\.
_START = r"""(?:^|(?<=[\s"'`(\[{=:,;]))"""
_NAME = r"""[^\s/\\"](?:[^\n/\\"]*[^\s/\\"'`(\[{=:~])?(?<!\s\.\.)"""  # with spaces, but not up to the next path
_FOLDERS = re.compile(rf"{_START}(?:(?:file://|~|\.\.)?/|[A-Za-z]:[\\/]|\\\\)(?:{_NAME}[\\/])+(?=\.?[^\s.,;:!?)])")


def without_folders(text: str) -> str:
    """`/home/ann/my index/index.json: damaged` becomes `…/index.json: damaged`."""
    return _FOLDERS.sub("…/", text)
