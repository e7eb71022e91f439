"""The error for a feature whose optional dependencies are not installed."""

from __future__ import annotations

import importlib.util

from graftwork import UserError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Check that the `modules` which `feature` needs are installed, without importing them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(f'{feature} needs {module}. Run `graftwork install "audio[{extra}]"`.')
