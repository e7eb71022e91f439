"""Look-ups in a model's folder."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from graftwork import Base, UserError
from graftwork_hf import read_json, stated_context
from graftwork_retrieval.pretrained.recipe import POOLING_FLAGS

NO_LIMIT = 2**20


def refusal(base: Base, cause: str) -> UserError:
    return UserError(cause, place=f"--base {base.name}")


def config_of(base: Base, folder: str, name: str = "config.json") -> dict[str, Any]:
    """Empty where there is no such file."""
    return read_json(base, posixpath.join(folder, name)) or {}


def kind_of(type_name: str) -> str:
    """Only ever compared, never imported. Releases differ in all but the last part."""
    return type_name.rpartition(".")[2]


def is_relik(config: dict[str, Any]) -> bool:
    """A retriever that ReLiK or golden-retriever has saved: a BERT, with layers that follow the pooling."""
    return "GoldenRetrieverModel" in (config.get("architectures") or ())


def is_e5(base: Base) -> bool:
    pattern = r"(^|[/\\]|--)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?($|[/\\])"
    origin = config_of(base, "").get("_name_or_path") or ""
    return any(re.search(pattern, name.lower()) for name in (base.name, origin))


def pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    modes = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    return (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])


def positions_of(config: Any) -> int:
    return stated_context(config) or NO_LIMIT
