"""How text becomes a vector: what the base's own files say, with the user's settings laid over it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from graftwork import Base, UserError
from graftwork_hf import load_config, read_json
from graftwork_retrieval.settings import RetrievalSettings

Side = Literal["query", "document"]
SIDES: tuple[Side, Side] = ("query", "document")

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""sentence-transformers' older names; several modes are joined in this order."""
_LONGEST = 512


@dataclass(frozen=True)
class Stage:
    """A sentence-transformers module that follows pooling."""

    kind: str
    folder: str
    config: dict[str, Any]


@dataclass(frozen=True)
class TowerRecipe:
    folder: str = ""
    prefix: str = ""
    max_length: int = _LONGEST
    lower_case: bool = False
    pooling: tuple[str, ...] = ("mean",)
    pools_prefix: bool = True
    stages: list[Stage] = field(default_factory=list)


@dataclass(frozen=True)
class Recipe:
    towers: dict[Side, TowerRecipe]
    separate: bool
    cosine: bool
    temperature: float


def read_recipe(base: Base, settings: RetrievalSettings) -> Recipe:
    modules = read_json(base, "modules.json")
    about = (modules and read_json(base, "config_sentence_transformers.json")) or {}
    routed = bool(modules) and _kind(modules[0]["type"]) == "Router"
    if routed:
        router = read_json(base, "router_config.json")
        routes = {side: [(_kind(router["types"][path]), path) for path in router["structure"][side]] for side in SIDES}
    else:
        routes = {side: [] for side in SIDES}
    after = [(_kind(module["type"]), module["path"]) for module in (modules or [])[routed:]]

    is_e5 = _is_e5(base)
    prompts = {name: text for name, text in (about.get("prompts") or {}).items() if text}
    default = prompts.get(about.get("default_prompt_name") or "", "")
    names = {"query": ["query"], "document": ["document", "passage", "corpus"]}
    # A folder that states a prompt means what it says; e5's published folders state none.
    known = {"query": "query: ", "document": "passage: "} if is_e5 and not prompts else {}
    towers, normalised = {}, False
    for side in SIDES:
        tower, positions = _read_tower(base, routes[side] + after)
        normalised = bool(tower.stages) and tower.stages[-1].kind == "Normalize"
        prefix = getattr(settings, f"{side}_prefix")
        length = (settings.query_length if side == "query" else None) or settings.max_length
        if length and length > positions:
            name = "query_length" if side == "query" and settings.query_length else "max_length"
            raise UserError(f"task.{name}: {base.name} has only {positions} positions, not {length}. Lower it.")
        towers[side] = replace(
            tower,
            prefix=next((prompts[n] for n in names[side] if n in prompts), known.get(side, default))
            if prefix is None
            else prefix,
            max_length=length or tower.max_length,
            pooling=(settings.pooling,) if settings.pooling else tower.pooling,
            stages=tower.stages[:-1] if normalised else tower.stages,
        )
    cosine = (
        settings.similarity == "cosine"
        if settings.similarity
        else normalised or about.get("similarity_fn_name") != "dot"
    )
    temperature = settings.temperature or (1.0 if not cosine else 0.01 if is_e5 else 0.05)
    return Recipe(towers, routed or settings.separate_towers, cosine, temperature)


def _kind(type_name: str) -> str:
    """Only ever compared, never imported. Releases differ in all but the last part."""
    return type_name.rpartition(".")[2]


def _is_e5(base: Base) -> bool:
    pattern = r"(^|[/\\]|--)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?($|[/\\])"
    origin = (read_json(base, "config.json") or {}).get("_name_or_path") or ""
    return any(re.search(pattern, name.lower()) for name in (base.name, origin))


def _read_tower(base: Base, modules: list[tuple[str, str]]) -> tuple[TowerRecipe, int]:
    """A plain transformers folder has no modules, and gets mean pooling. Also returns the model's positions."""

    def config_of(folder: str, name: str = "config.json") -> dict[str, Any]:
        return read_json(base, f"{folder}/{name}" if folder else name) or {}

    tower, stated = TowerRecipe(), None
    for kind, folder in modules:
        if kind == "Transformer":
            config = config_of(folder, "sentence_bert_config.json")
            tower, stated = (
                replace(tower, folder=folder, lower_case=bool(config.get("do_lower_case"))),
                config.get("max_seq_length"),
            )
        elif kind == "Pooling":
            config = config_of(folder)
            modes = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
            modes = [modes] if isinstance(modes, str) else modes or ["mean"]
            tower = replace(tower, pooling=tuple(modes), pools_prefix=config.get("include_prompt", True))
        elif kind in ("Dense", "LayerNorm", "Normalize"):
            tower.stages.append(Stage(kind, folder, {} if kind == "Normalize" else config_of(folder)))
        elif kind != "Dropout":
            raise UserError(f"--base {base.name}: its module {kind} is not supported. Use a dense bi-encoder.")

    model = load_config(base, tower.folder)
    positions = getattr(model, "max_position_embeddings", None) or 2**20
    if re.search(r"roberta|camembert|mpnet", model.model_type):  # these count positions from their padding id
        positions -= 2
    stated = stated or min(
        _LONGEST, config_of(tower.folder, "tokenizer_config.json").get("model_max_length") or _LONGEST
    )
    return replace(tower, max_length=int(min(stated, positions))), positions
