"""The libraries for PDF and Word files are optional."""

from __future__ import annotations

import importlib.util

from graftwork import UserError


class MissingExtra(UserError):
    """Stops the command, so that it is reported once and not for each file."""


def require(kind: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingExtra(f"{kind} files need an extra. Run `pip install 'graftwork-retrieval[documents]'`.")
