"""A sentence-transformers folder. Where possible, it uses the older config keys, which every release can read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from graftwork import Exporter, Run
from graftwork_hf import quiet, save_for_export
from graftwork_retrieval import export
from graftwork_retrieval.export import write_json
from graftwork_retrieval.export.card import model_card
from graftwork_retrieval.model import Dense, LayerNorm, Normalize, Tower, Truncate
from graftwork_retrieval.pretrained.recipe import POOLING_FLAGS, SIDES, TowerRecipe
from graftwork_retrieval.pretrained.tokens import Tokens


class SentenceTransformersExporter(Exporter):
    def write(self, run: Run, path: Path) -> None:
        export.require("sentence-transformers", "sentence_transformers")
        task: Any = run.task
        model: Any = run.merged()
        recipe = task.recipe
        path.mkdir()
        # A shared tower also needs two routes if queries and documents have different lengths.
        if recipe.separate or recipe.towers["query"].max_length != recipe.towers["document"].max_length:
            routes = {
                side: _write_tower(path, f"{side}_", model.tower(side), task.tokens[side], recipe.cosine)
                for side in SIDES
            }
            kinds = routes["query"] | routes["document"]
            router = {
                "types": {folder: export.MODULE_PREFIX + kind for folder, kind in kinds.items()},
                "structure": {side: list(route) for side, route in routes.items()},
                "parameters": {"default_route": "document", "allow_empty_key": True},
            }
            write_json(path / "router_config.json", router)
            modules = {"": "Router"}
        else:
            modules = _write_tower(path, "", model.tower("query"), task.tokens["document"], recipe.cosine)
        export.write_module_list(path, modules)
        config = {
            "prompts": {side: recipe.towers[side].prefix for side in SIDES},
            "default_prompt_name": None,
            "similarity_fn_name": "cosine" if recipe.cosine else "dot",
        }
        write_json(path / "config_sentence_transformers.json", config)
        (path / "README.md").write_text(model_card(run, model.width), encoding="utf-8")

    def verify(self, run: Run, path: Path) -> float:
        from sentence_transformers import SentenceTransformer

        with quiet():
            loaded = SentenceTransformer(
                str(path), device="cpu", local_files_only=True, model_kwargs={"use_kernels": False}
            )
        encoders = {"query": loaded.encode_query, "document": loaded.encode_document}
        return max(export.difference(run, side, encoders[side](export.TEXTS, convert_to_tensor=True)) for side in SIDES)


def _write_tower(root: Path, route: str, tower: Tower, tokens: Tokens, cosine: bool) -> dict[str, str]:
    """Write one tower's modules, and return the folder and class name of each, in order."""
    recipe = tokens.recipe
    first = f"{route}0_Transformer" if route else ""
    if list(tower.pooling) != [mode for mode in POOLING_FLAGS if mode in tower.pooling]:
        pooling: dict[str, Any] = {
            "embedding_dimension": tower.encoder.config.hidden_size,
            "pooling_mode": tower.pooling,
        }
    else:
        pooling = {"word_embedding_dimension": tower.encoder.config.hidden_size}
        pooling |= {flag: mode in tower.pooling for mode, flag in POOLING_FLAGS.items()}
    save_for_export(root / first, tower.encoder, tokens.for_export())
    write_json(root / first / "sentence_bert_config.json", _transformer_config(recipe))
    write_json(root / f"{route}1_Pooling" / "config.json", pooling | {"include_prompt": recipe.pools_prefix})

    modules = {first: "Transformer", f"{route}1_Pooling": "Pooling"}
    stages = [_as_dense(stage) if isinstance(stage, Truncate) else stage for stage in (*tower.stages, *tower.head)]
    if cosine:
        stages.append(Normalize())
    for stage in stages:
        folder = root / f"{route}{len(modules)}_{type(stage).__name__}"
        modules[folder.name] = type(stage).__name__
        folder.mkdir()
        if not isinstance(stage, Normalize):
            write_json(folder / "config.json", _stage_config(stage))
            safetensors.torch.save_file(stage.state_dict(), folder / "model.safetensors")
    return modules


def _transformer_config(recipe: TowerRecipe) -> dict[str, Any]:
    config: dict[str, Any] = {"max_seq_length": recipe.max_length, "do_lower_case": recipe.lower_case}
    if chat := recipe.chat:  # only the newer config keys can express this
        text = {"method": "forward", "method_output_name": "last_hidden_state"}
        message = text | {"format": "structured" if chat.structured else "flat"}
        config["modality_config"] = {"text": text, "message": message}
        config["module_output_name"] = "token_embeddings"
        config["processing_kwargs"] = {"chat_template": chat.options | {"restore_suffix": chat.keeps_ending}}
    return config


def _as_dense(stage: Truncate) -> Dense:
    """Express truncation as a Dense layer. `truncate_dim` would apply too late, after added layers and normalising."""
    with torch.random.fork_rng([]):
        dense = Dense(stage.inputs, stage.outputs, bias=False)
    nn.init.eye_(dense.linear.weight)
    return dense


def _stage_config(stage: nn.Module) -> dict[str, Any]:
    if isinstance(stage, LayerNorm):
        return {"dimension": len(stage.norm.weight)}
    assert isinstance(stage, Dense)
    activation = type(stage.activation)
    return {
        "in_features": stage.linear.in_features,
        "out_features": stage.linear.out_features,
        "bias": stage.linear.bias is not None,
        "activation_function": f"{activation.__module__}.{activation.__name__}",
    } | ({} if stage.residual is None else {"use_residual": True})
