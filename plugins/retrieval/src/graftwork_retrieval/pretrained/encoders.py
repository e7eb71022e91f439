"""Loading the transformers encoder, which may be part of a T5 or DPR model or have a PEFT adapter."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import posixpath
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from graftwork import Base, first_line, hash_path
from graftwork_hf import find_file, load_config, load_model, pin_revision, quiet
from graftwork_retrieval.pretrained.recipe import Adapted, TowerRecipe
from graftwork_retrieval.pretrained.recipe.files import base_error, config_of

_ENCODER_HALVES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
}
_DPR_ENCODERS = ("DPRQuestionEncoder", "DPRContextEncoder")
_PEFT_PREFIX = "base_model.model."


def load_encoder(base: Base, recipe: TowerRecipe, dropout: float | None) -> Any:
    import transformers

    source = base
    folder = recipe.folder
    if adapted := recipe.adapted:
        source = Base(adapted.name, adapted.revision)
        folder = ""
        if adapted.sha256 and adapted.sha256 != _hash_weights(adapted.name):
            raise base_error(
                base, f"the model beneath its adapter has changed or is gone. Put it back at {adapted.name}."
            )
    config = load_config(source, folder)
    if adapted or config.model_type == "dpr":  # their weights are changed below, so loading cannot be deferred
        source = replace(source, with_weights=base.with_weights, defer=None)
    if config.model_type == "dpr":
        encoder = _load_dpr(source, folder, config, dropout)
    elif config.model_type in _ENCODER_HALVES:
        encoder = load_model(getattr(transformers, _ENCODER_HALVES[config.model_type]), source, dropout, folder)
    elif handled := [stage.config["weights"] for stage in recipe.stages if "weights" in stage.config]:
        encoder = load_model(transformers.AutoModel, source, dropout, folder, handled=handled)
        vars(encoder.config).pop("auto_map", None)  # it is a plain BERT now, and is exported as one
    elif config.is_encoder_decoder:
        raise base_error(base, f"this is an encoder-decoder model ({config.model_type}). Use an encoder, or a T5.")
    else:
        encoder = load_model(transformers.AutoModel, source, dropout, folder)
    if adapted and base.with_weights:  # not needed without weights, since merging changes no shapes
        encoder = _merge_adapter(encoder, base, recipe.folder)
    if isinstance(getattr(encoder, "pooler", None), torch.nn.Module):
        encoder.pooler = None  # never used, so it would be trained and saved for nothing
    return encoder


def linear_layers(model: torch.nn.Module) -> list[str]:
    """The names of a model's linear layers. GPT-2 has its own class for them, `Conv1D`."""
    return [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]


def find_adapted(base: Base, folder: str) -> Adapted | None:
    """If the folder holds a PEFT adapter, return the model that it adapts."""
    adapter = config_of(base, folder, "adapter_config.json")
    if not adapter:
        return None
    name = adapter.get("base_model_name_or_path") or os.path.join(base.name, "base")  # `--format peft` saves it there
    if os.path.isdir(name):
        return Adapted(os.path.abspath(name), None, _hash_weights(name))
    if os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise base_error(
            base, f"its adapter is for {name}, which is not there. Fix base_model_name_or_path in adapter_config.json."
        )
    return Adapted(name, adapter.get("revision") or pin_revision(name), None)


def load_encoder_config(base: Base, folder: str, adapted: Adapted | None) -> Any:
    return load_config(Base(adapted.name, adapted.revision)) if adapted else load_config(base, folder)


def tokenizer_place(base: Base, folder: str, adapted: Adapted | None) -> tuple[Base, str]:
    if adapted and not find_file(base, posixpath.join(folder, "tokenizer_config.json")):
        return Base(adapted.name, adapted.revision), ""
    return base, folder


def hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(bytes.fromhex(hash_path(path)) for path in paths)).hexdigest()


def _hash_weights(folder: str) -> str:
    paths = sorted(Path(folder).glob("*"))
    return hash_files(
        p for p in paths if p.name == "config.json" or p.match("*.safetensors") or p.match("pytorch_model*")
    )


def _load_dpr(base: Base, folder: str, config: Any, dropout: float | None) -> Any:
    """Load the BERT inside a DPR encoder as a standalone BERT, so that it is exported as one."""
    import transformers

    architecture = (config.architectures or _DPR_ENCODERS)[0]
    if architecture not in _DPR_ENCODERS or config.projection_dim:
        raise base_error(
            base, "of DPR's models, only question and context encoders without projection_dim are supported."
        )
    bert = load_model(getattr(transformers, architecture), base, dropout, folder).base_model.bert_model
    shared = transformers.BertConfig().to_dict().keys() - {"model_type", "architectures"}
    bert_config = transformers.BertConfig(
        **{key: value for key, value in bert.config.to_dict().items() if key in shared}
    )
    encoder = transformers.BertModel(bert_config, add_pooling_layer=False)
    encoder.load_state_dict(bert.state_dict(), assign=True)
    return encoder.eval()


def _merge_adapter(encoder: Any, base: Base, folder: str) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise base_error(base, 'it is a PEFT adapter, and PEFT is absent. Run `graftwork install "retrieval[peft]"`.')
    import peft

    path = find_file(base, posixpath.join(folder, "adapter_model.safetensors"))
    if path is None:
        raise base_error(base, "adapter_model.safetensors is missing. Save the adapter again, as safetensors.")
    # An adapter that was trained under a head has one more level in its names.
    under_head = f"{_PEFT_PREFIX}{encoder.base_model_prefix}."
    weights = safetensors.torch.load_file(path)
    if not hasattr(encoder, encoder.base_model_prefix):
        weights = {name.replace(under_head, _PEFT_PREFIX, 1): tensor for name, tensor in weights.items()}
    try:
        with quiet():
            config = peft.PeftConfig.from_peft_type(
                **config_of(base, folder, "adapter_config.json") | {"task_type": None}
            )
            wrapped = peft.get_peft_model(encoder, config)
            if unmatched := sorted(
                weights.keys() ^ peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
            ):
                raise ValueError(f"the weight {unmatched[0]} is in only one of them")
            peft.set_peft_model_state_dict(wrapped, weights)
            merged = wrapped.merge_and_unload()
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise base_error(
            base,
            f"its PEFT adapter cannot be merged into the encoder ({first_line(error)}). "
            "Merge it with PEFT's merge_and_unload, and give that folder.",
        ) from error
    return merged.requires_grad_(True).eval()
