"""Reading the configuration files in a model's folder."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from graftwork import Base, UserError
from graftwork_hf import read_json, stated_context
from graftwork_retrieval.pretrained.recipe import POOLING_FLAGS

NO_LIMIT = 2**20


def base_error(base: Base, cause: str) -> UserError:
    return UserError(cause, place=f"--base {base.name}")


def config_of(base: Base, folder: str, name: str = "config.json") -> dict[str, Any]:
    """Read a JSON file of the model. A missing file gives an empty dict."""
    return read_json(base, posixpath.join(folder, name)) or {}


def kind_of(type_name: str) -> str:
    """A module's class name, which is the same in every release. It is only compared, and never imported."""
    return type_name.rpartition(".")[2]


def modules_of(base: Base) -> list[tuple[str, str]]:
    """The class name and folder of each sentence-transformers module. A plain transformers model has none."""
    return [(kind_of(module["type"]), module["path"]) for module in read_json(base, "modules.json") or []]


def is_relik(config: dict[str, Any]) -> bool:
    """Whether ReLiK or golden-retriever saved this model. It is then a BERT with extra layers after the pooling."""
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
