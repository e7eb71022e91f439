"""A sentence-transformers folder, in the older spelling that every release reads where that can state the model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from graftwork import Exporter, Run
from graftwork_hf import quiet, save_for_export
from graftwork_retrieval import export
from graftwork_retrieval.export.card import model_card
from graftwork_retrieval.model import Dense, LayerNorm, Normalize, Tower, Truncate
from graftwork_retrieval.pretrained.recipe import POOLING_FLAGS, SIDES, TowerRecipe
from graftwork_retrieval.pretrained.tokens import Tokens


class SentenceTransformersExporter(Exporter):
    def write(self, run: Run, path: Path) -> None:
        export.require("sentence-transformers", "sentence_transformers")
        task: Any = run.task
        model: Any = run.merged()
        recipe, routes = task.recipe, {}
        path.mkdir()
        # One tower with two lengths needs a route for each, too.
        if routed := recipe.separate or len({tower.max_length for tower in recipe.towers.values()}) > 1:
            routes = {
                side: _write_tower(path, f"{side}_", model.tower(side), task.tokens[side], recipe.cosine)
                for side in SIDES
            }
            router = {
                "types": {folder: kind for route in routes.values() for folder, kind in route.items()},
                "structure": {side: list(route) for side, route in routes.items()},
                "parameters": {"default_route": "document", "allow_empty_key": True},
            }
            _write_json(path / "router_config.json", router)
        modules = (
            {"": _type("Router")}
            if routed
            else _write_tower(path, "", model.tower("query"), task.tokens["document"], recipe.cosine)
        )
        listed = [
            {"idx": i, "name": str(i), "path": folder, "type": kind} for i, (folder, kind) in enumerate(modules.items())
        ]
        _write_json(path / "modules.json", listed)
        about = {
            "prompts": {side: recipe.towers[side].prefix for side in SIDES},
            "default_prompt_name": None,
            "similarity_fn_name": "cosine" if recipe.cosine else "dot",
        }
        _write_json(path / "config_sentence_transformers.json", about)
        (path / "README.md").write_text(model_card(run, model.width), encoding="utf-8")

    def verify(self, run: Run, path: Path) -> float:
        from sentence_transformers import SentenceTransformer

        with quiet():
            loaded = SentenceTransformer(
                str(path), device="cpu", local_files_only=True, model_kwargs={"use_kernels": False}
            )
        encoders = {"query": loaded.encode_query, "document": loaded.encode_document}
        return max(export.difference(run, side, encoders[side](export.TEXTS, convert_to_tensor=True)) for side in SIDES)


def _type(kind: str) -> str:
    return f"sentence_transformers.models.{kind}"


def _write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _write_tower(root: Path, route: str, tower: Tower, tokens: Tokens, cosine: bool) -> dict[str, str]:
    """Returns each module's folder and type, in order."""
    recipe, first = tokens.recipe, f"{route}0_Transformer" if route else ""
    if list(tower.pooling) != [mode for mode in POOLING_FLAGS if mode in tower.pooling]:
        pooling: dict[str, Any] = {
            "embedding_dimension": tower.encoder.config.hidden_size,
            "pooling_mode": tower.pooling,
        }
    else:
        pooling = {"word_embedding_dimension": tower.encoder.config.hidden_size}
        pooling |= {flag: mode in tower.pooling for mode, flag in POOLING_FLAGS.items()}
    save_for_export(root / first, tower.encoder, tokens.for_export())
    _write_json(root / first / "sentence_bert_config.json", _transformer_config(recipe))
    _write_json(root / f"{route}1_Pooling" / "config.json", pooling | {"include_prompt": recipe.pools_prefix})

    modules = {first: _type("Transformer"), f"{route}1_Pooling": _type("Pooling")}
    stages = [_as_dense(stage) if isinstance(stage, Truncate) else stage for stage in (*tower.stages, *tower.head)]
    if cosine:
        stages.append(Normalize())
    for stage in stages:
        folder = root / f"{route}{len(modules)}_{type(stage).__name__}"
        modules[folder.name] = _type(type(stage).__name__)
        folder.mkdir()
        if not isinstance(stage, Normalize):
            _write_json(folder / "config.json", _stage_config(stage))
            safetensors.torch.save_file(stage.state_dict(), folder / "model.safetensors")
    return modules


def _transformer_config(recipe: TowerRecipe) -> dict[str, Any]:
    config: dict[str, Any] = {"max_seq_length": recipe.max_length, "do_lower_case": recipe.lower_case}
    if chat := recipe.chat:  # which only the newer spelling can state
        text = {"method": "forward", "method_output_name": "last_hidden_state"}
        message = text | {"format": "structured" if chat.structured else "flat"}
        config["modality_config"] = {"text": text, "message": message}
        config["module_output_name"] = "token_embeddings"
        config["processing_kwargs"] = {"chat_template": chat.options | {"restore_suffix": chat.keeps_ending}}
    return config


def _as_dense(stage: Truncate) -> Dense:
    """`truncate_dim` would cut the embedding last of all, after the added layers and the normalising."""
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
