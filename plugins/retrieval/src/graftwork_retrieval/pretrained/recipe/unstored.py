"""The recipe of an old run that did not store one, read from the base model as that release read it.

Some of this differs from sentence-transformers. It must never be corrected: the run's weights were fitted to it.
"""

from __future__ import annotations

from dataclasses import replace

from graftwork import Base
from graftwork_hf import load_config
from graftwork_retrieval.pretrained.recipe import SIDES, Recipe, Stage, TowerRecipe
from graftwork_retrieval.pretrained.recipe.files import (
    config_of,
    is_e5,
    kind_of,
    modules_of,
    pooling_modes,
    positions_of,
)

_LONGEST = 512


def read_as_trained(base: Base) -> Recipe:
    modules = modules_of(base)
    config = config_of(base, "", "config_sentence_transformers.json") if modules else {}
    routed = bool(modules) and modules[0][0] == "Router"
    routes = dict.fromkeys(SIDES, modules)
    if routed:
        router = config_of(base, "", "router_config.json")
        for side in SIDES:
            routes[side] = [(kind_of(router["types"][path]), path) for path in router["structure"][side]] + modules[1:]

    prompts = {name: text for name, text in (config.get("prompts") or {}).items() if text}
    default = prompts.get(config.get("default_prompt_name") or "", "")
    if is_e5(base) and not prompts:
        prompts = {"query": "query: ", "document": "passage: "}
    for_documents = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts]
    query, _ = _read_tower(base, routes["query"], prompts.get("query", default))
    document, normalised = _read_tower(base, routes["document"], next(iter(for_documents), default))
    if query.folder == document.folder:
        document = replace(document, pooling=query.pooling, stages=query.stages)
    cosine = normalised or config.get("similarity_fn_name") != "dot"
    return Recipe({"query": query, "document": document}, routed, cosine, 0.01 if is_e5(base) else 0.05)


def _read_tower(base: Base, modules: list[tuple[str, str]], prefix: str) -> tuple[TowerRecipe, bool]:
    """Return the tower, and whether it ended with a Normalize, which is removed."""
    encoder_folder = ""
    transformer_config = {}
    pooling = {}
    stages = []
    for kind, folder in modules:
        if kind == "Transformer":
            encoder_folder = folder
            transformer_config = config_of(base, folder, "sentence_bert_config.json")
        elif kind == "Pooling":
            pooling = config_of(base, folder)
        elif kind != "Dropout":
            stages.append(Stage(kind, folder, {} if kind == "Normalize" else config_of(base, folder)))
    if normalised := bool(stages) and stages[-1].kind == "Normalize":
        stages.pop()
    positions = positions_of(load_config(base, encoder_folder))
    tokenizer_limit = config_of(base, encoder_folder, "tokenizer_config.json").get("model_max_length") or _LONGEST
    length = int(min(transformer_config.get("max_seq_length") or min(_LONGEST, tokenizer_limit), positions))
    lower_case = bool(transformer_config.get("do_lower_case"))
    pools_prefix = pooling.get("include_prompt", True)
    tower = TowerRecipe(
        encoder_folder, length, positions, prefix, lower_case, pooling_modes(pooling), pools_prefix, stages
    )
    return tower, normalised
