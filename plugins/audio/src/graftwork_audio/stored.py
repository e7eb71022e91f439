"""A run's JSON assets, each with the version of its format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graftwork import Assets, UserError

__all__ = ["load_asset", "store_asset"]


def store_asset(assets: Assets, name: str, values: Mapping[str, Any], version: int = 1) -> None:
    assets[name] = {"version": version, **values}


def load_asset(assets: Assets, name: str, version: int = 1) -> dict[str, Any]:
    path = assets.folder / f"{name}.json"
    try:
        values = dict(assets[name])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path}: the file is missing or damaged. Copy the whole run again.") from None
    if values.pop("version", None) != version:
        raise UserError(f"{path}: another release wrote this. Install the versions that the run's run.json lists.")
    return values
