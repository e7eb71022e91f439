"""Reading a base model's recipe as sentence-transformers would. Unsupported options give an error or a warning."""

from __future__ import annotations

import ast
import logging
import posixpath
from dataclasses import replace
from typing import Any

from graftwork import Base, first_line
from graftwork_retrieval.pretrained.recipe import POOLING_FLAGS, SIDES, Recipe, Side, Stage, TowerRecipe
from graftwork_retrieval.pretrained.recipe.files import base_error, config_of, is_e5, kind_of, modules_of, pooling_modes
from graftwork_retrieval.pretrained.recipe.prompts import choose_prefixes
from graftwork_retrieval.pretrained.recipe.transformer import read_plain, read_transformer
from graftwork_retrieval.settings import EncoderSettings

log = logging.getLogger("graftwork")

Module = tuple[str, str]
"""A module's class name and folder."""

_MODEL_CONFIG = "config_sentence_transformers.json"
_KNOWN_KEYS = {"__version__", "model_type", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"}
_ROUTE_NAMES = {"query": ("question", "queries", "qry"), "document": ("passage", "doc", "corpus", "documents")}


def read_recipe(base: Base, settings: EncoderSettings, warn: bool = True) -> Recipe:
    """Read the recipe without applying the settings. They only show whether the user has resolved an ambiguity."""
    unused: list[str] = []
    try:
        recipe = _read(base, settings, unused)
    except (KeyError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        cause = f"its sentence-transformers files are damaged ({first_line(error)}). Save or copy the model again."
        raise base_error(base, cause) from error
    if unused and warn:
        log.warning("--base %s: not used: %s.", base.name, "; ".join(dict.fromkeys(unused)))
    return recipe


def _read(base: Base, settings: EncoderSettings, unused: list[str]) -> Recipe:
    modules = modules_of(base)
    model_config = config_of(base, "", _MODEL_CONFIG) if modules else {}
    if (kind := model_config.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise base_error(
            base, f"this is a {kind}, which does not produce a dense embedding for a text. Use a bi-encoder."
        )
    unused += [f"{key} in {_MODEL_CONFIG}" for key, value in model_config.items() if value and key not in _KNOWN_KEYS]
    similarity = model_config.get("similarity_fn_name")
    if similarity not in (None, "cosine", "dot") and not settings.similarity:
        unused.append(f'the similarity "{similarity}" (cosine takes its place; see task.similarity)')

    if modules:
        routes = {side: _follow_routes(base, modules, side, unused) for side in SIDES}
        towers = {side: _read_tower(base, routes[side], side, unused) for side in SIDES}
        separate = routes["query"] != routes["document"]
    else:
        plain, similarity = read_plain(base, settings)
        towers = dict.fromkeys(SIDES, plain)
        separate = False

    # A final Normalize means cosine similarity. It is applied later, after any layers that the settings add.
    normalised = all(tower.stages and tower.stages[-1].kind == "Normalize" for tower in towers.values())
    cosine = normalised or similarity != "dot"
    prefixes = choose_prefixes(base, model_config, settings, unused)
    for side, tower in towers.items():
        stages = tower.stages[:-1] if normalised else tower.stages
        if model_config.get("truncate_dim"):
            stages = [*stages, Stage("Truncate", "", {"width": int(model_config["truncate_dim"])})]
        towers[side] = replace(tower, stages=stages, prefix=prefixes[side])
    query = towers["query"]
    document = towers["document"]
    return Recipe(
        towers,
        separate,
        cosine,
        cosine_temperature=0.01 if is_e5(base) else 0.05,
        shares_encoder=separate and query.folder == document.folder,
        limits_queries=query.max_length < document.max_length,
    )


def _follow_routes(base: Base, modules: list[Module], side: Side, unused: list[str]) -> list[Module]:
    """The modules that one side's texts pass through, with each Router replaced by that side's route."""
    passed = []
    for kind, folder in modules:
        if kind not in ("Router", "Asym"):
            passed.append((kind, folder))
            continue
        router = config_of(base, folder, "router_config.json") or config_of(base, folder)
        chosen = {each: _route_name(base, router, each) for each in SIDES}
        unused += [f'the route "{name}"' for name in router["structure"] if name not in chosen.values()]
        names = router["structure"][chosen[side]]
        if not all(names):
            raise ValueError("a route names a module without a folder")
        route = [(kind_of(router["types"][name]), posixpath.join(folder, name)) for name in names]
        passed += _follow_routes(base, route, side, unused)
    return passed


def _route_name(base: Base, router: dict[str, Any], side: Side) -> str:
    stated = router.get("parameters", {}).get("route_mappings") or {}
    mappings = {ast.literal_eval(key): name for key, name in stated.items()}
    for task_and_modality in ((side, "text"), (side, None), (None, "text"), (None, None)):
        if task_and_modality in mappings:
            return mappings[task_and_modality]
    for wanted in (side, "text", *_ROUTE_NAMES[side]):
        for name in router["structure"]:
            if name.lower() == wanted:
                return name
    routes = ", ".join(router["structure"])
    raise base_error(base, f'none of its Router\'s routes ({routes}) is for a {side}. Save it with one named "{side}".')


def _read_tower(base: Base, modules: list[Module], side: Side, unused: list[str]) -> TowerRecipe:
    modules = [module for module in modules if module[0] != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "LayerNorm", "Normalize"}.issuperset(kinds[2:]):
        raise base_error(
            base,
            f"its modules ({', '.join(kinds)}) are not supported. Use a dense bi-encoder: a Transformer, "
            "a Pooling, and then any of Dense, LayerNorm and Normalize.",
        )
    tower = read_transformer(base, modules[0][1], side, unused)
    pooling = config_of(base, modules[1][1])
    if not pooling:
        raise base_error(base, f"{modules[1][1]}/config.json is missing. Copy the whole model again.")
    if unknown := [mode for mode in pooling_modes(pooling) if mode not in POOLING_FLAGS]:
        raise base_error(base, f'its pooling "{unknown[0]}" is not supported, only {", ".join(POOLING_FLAGS)}.')

    stages = []
    for kind, folder in modules[2:]:
        config = config_of(base, folder)
        if kind == "Dense" and not {"in_features", "out_features"} <= config.keys():
            raise base_error(base, f"{folder}/config.json is missing or incomplete. Copy the whole model again.")
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                raise base_error(base, f'{folder} has the {key} "{config[key]}". Only sentence_embedding is supported.')
        stages.append(Stage(kind, folder, config))
    return replace(
        tower, pooling=pooling_modes(pooling), pools_prefix=bool(pooling.get("include_prompt", True)), stages=stages
    )
