"""The recipe of a run that holds none, as the release that trained it read its base model.

Some of this differs from sentence-transformers. It must never be corrected: the run's weights were fitted to it.
"""

from __future__ import annotations

from dataclasses import replace

from graftwork import Base
from graftwork_hf import load_config, read_json
from graftwork_retrieval.pretrained.recipe import SIDES, Recipe, Stage, TowerRecipe
from graftwork_retrieval.pretrained.recipe.files import config_of, is_e5, kind_of, pooling_modes, positions_of

_LONGEST = 512


def read_as_trained(base: Base) -> Recipe:
    modules = [(kind_of(module["type"]), module["path"]) for module in read_json(base, "modules.json") or []]
    about = config_of(base, "", "config_sentence_transformers.json") if modules else {}
    routed = bool(modules) and modules[0][0] == "Router"
    routes = dict.fromkeys(SIDES, modules)
    if routed:
        router = config_of(base, "", "router_config.json")
        for side in SIDES:
            routes[side] = [(kind_of(router["types"][path]), path) for path in router["structure"][side]] + modules[1:]

    prompts = {name: text for name, text in (about.get("prompts") or {}).items() if text}
    default = prompts.get(about.get("default_prompt_name") or "", "")
    if is_e5(base) and not prompts:
        prompts = {"query": "query: ", "document": "passage: "}
    for_documents = [prompts[name] for name in ("document", "passage", "corpus") if name in prompts]
    query, _ = _read_tower(base, routes["query"], prompts.get("query", default))
    document, normalised = _read_tower(base, routes["document"], next(iter(for_documents), default))
    if query.folder == document.folder:
        document = replace(document, pooling=query.pooling, stages=query.stages)
    cosine = normalised or about.get("similarity_fn_name") != "dot"
    return Recipe({"query": query, "document": document}, routed, cosine, 0.01 if is_e5(base) else 0.05)


def _read_tower(base: Base, modules: list[tuple[str, str]], prefix: str) -> tuple[TowerRecipe, bool]:
    """Also returns whether it ended with a Normalize, which is left out."""
    home, own, pooling, stages = "", {}, {}, []
    for kind, folder in modules:
        if kind == "Transformer":
            home, own = folder, config_of(base, folder, "sentence_bert_config.json")
        elif kind == "Pooling":
            pooling = config_of(base, folder)
        elif kind != "Dropout":
            stages.append(Stage(kind, folder, {} if kind == "Normalize" else config_of(base, folder)))
    if normalised := bool(stages) and stages[-1].kind == "Normalize":
        stages.pop()
    positions = positions_of(load_config(base, home))
    of_tokenizer = config_of(base, home, "tokenizer_config.json").get("model_max_length") or _LONGEST
    length = int(min(own.get("max_seq_length") or min(_LONGEST, of_tokenizer), positions))
    lower_case, pools_prefix = bool(own.get("do_lower_case")), pooling.get("include_prompt", True)
    tower = TowerRecipe(home, length, positions, prefix, lower_case, pooling_modes(pooling), pools_prefix, stages)
    return tower, normalised
