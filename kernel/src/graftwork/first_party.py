"""What graftwork's own packages offer, whether or not they are installed."""

from __future__ import annotations

import functools
import importlib.metadata
import tomllib
from importlib import resources
from typing import Any


@functools.cache
def packages() -> dict[str, Any]:
    """The entries of first_party.toml, by the name that `graftwork install` takes: `lora` for graftwork-lora."""
    return tomllib.loads((resources.files("graftwork") / "first_party.toml").read_text(encoding="utf-8"))


def package_offering(name: str, kind: str | None = None) -> str | None:
    """The package that has a component of this name and, if given, this kind."""
    for package, entry in packages().items():
        for offered_kind, names in entry.get("offers", {}).items():
            if name in names and kind in (None, offered_kind):
                return package
    return None


def installed(distribution: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=distribution)), None)
