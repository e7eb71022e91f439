"""Imports a single-stack fish-speech checkpoint."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork import Assets, Base, Imported, UserError
from graftwork_hf import load_tokenizer, read_json
from graftwork_text2semantic.checkpoints import count_tokens, read_weights
from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.llama.model import FIRST_CODE
from graftwork_text2semantic.texts import TOKENIZER

log = logging.getLogger("graftwork")

_SUFFIXES = (".ckpt", ".pth", ".pt", ".safetensors")
_LAYOUT = "A fish-speech model is a folder with one checkpoint, config.json and the tokenizer's files."
_SUPPORTED = "Only the single stack of fish-speech 0.2 (December 2023) can be imported."
_EXAMPLE = '{"vocab_size": 36408, "n_head": 16, "num_codebooks": 4, "codebook_size": 168}'
_REQUIRED_KEYS = {"vocab_size": 1, "n_head": 1, "num_codebooks": 0}
"""The sizes that cannot be inferred from the weights, each with its minimum."""
_UNDERSTOOD = {*_REQUIRED_KEYS, "codebook_size", "n_local_heads", "rope_base", "norm_eps", "model_type"}
_SHOWN_BY_WEIGHTS = {"dim", "n_layer", "head_dim", "intermediate_size"}
_TRAINING_ONLY = {"max_seq_len", "dropout", "use_flash_attention", "use_gradient_checkpointing", "_target_"}
_BLOCK_LAYERS = (
    "attention.wqkv",
    "attention.wo",
    "attention_norm",
    "ffn_norm",
    "feed_forward.w1",
    "feed_forward.w2",
    "feed_forward.w3",
)
_BUFFERS = ("freqs_cis", "causal_mask", "k_cache", "v_cache")


def import_fish(path: Path, assets: Assets) -> Imported:
    """`path` is the checkpoint, or its folder."""
    folder = path if path.is_dir() else path.parent
    files = sorted(file for file in folder.iterdir() if file.suffix in _SUFFIXES) if path.is_dir() else [path]
    if len(files) != 1:
        raise UserError(f"--base {path}: it holds {len(files)} checkpoints. Name one, or give a run. {_LAYOUT}")
    config = read_json(Base(str(folder)), "config.json")
    config = config if isinstance(config, dict) else {}
    weights = {key.removeprefix("model."): value for key, value in read_weights(files[0], "state_dict").items()}
    if later := _later_layout(weights, config):
        raise UserError(f"--base {path}: this is {later}. {_SUPPORTED} Train a new model, without --base.")
    if missing := [
        key for key in _REQUIRED_KEYS if not isinstance(config.get(key), int) or config[key] < _REQUIRED_KEYS[key]
    ]:
        raise UserError(
            f"--base {path}: no config.json beside the checkpoint gives {', '.join(missing)}. fish-speech 0.2 saves "
            f"none, so write one from the model's training config. Its fine-tuning defaults are {_EXAMPLE}"
        )
    if any("lora_" in key for key in weights):
        raise UserError(f"--base {path}: it holds LoRA weights that are not merged. Merge them with fish-speech first.")
    tokenizer = load_tokenizer(Base(str(folder)))
    try:
        converted, settings = _convert(weights, config)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "its weights do not fit its config.json"
        raise UserError(f"--base {path}: this is not a single-stack fish-speech model: {cause}. {_LAYOUT}") from error
    if unused := [key for key in weights if not key.endswith(_BUFFERS)]:
        raise UserError(f"--base {path}: it has weights of another layout, such as {unused[0]}. {_SUPPORTED}")
    if unread := sorted(config.keys() - _UNDERSTOOD - _SHOWN_BY_WEIGHTS - _TRAINING_ONLY):
        log.warning("%s: these keys are not used: %s", folder / "config.json", ", ".join(unread))
    tokens = len(converted["embeddings.weight"])
    if not settings["codebooks"]:
        settings["codebook_size"] = count_tokens(tokenizer, "<s:{}>", path)
    if len(tokenizer) > tokens:
        raise UserError(f"--base {path}: its tokenizer has {len(tokenizer):,} tokens, its model {tokens:,}. {_LAYOUT}")
    tokenizer.save_pretrained(assets.folder / TOKENIZER)
    assets.save("fish", {"tokens": tokens})
    Codebooks(settings["codebooks"] or 1, settings["codebook_size"]).save(assets)
    return Imported(converted, settings)


def _later_layout(weights: dict[str, Tensor], config: dict[str, Any]) -> str | None:
    if config.get("model_type") == "dual_ar" or any(key.startswith("fast_") for key in weights):
        return "a dual-AR model of fish-speech 1.0 or later"
    if config.get("model_type") == "naive" or any(key.startswith("codebook_") for key in weights):
        return "the single stack of fish-speech 1.0 or later (naive), whose codebooks have a head of their own"
    return None


def _convert(weights: dict[str, Tensor], config: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights under our names, and the settings that they imply. Used keys are removed from `weights`."""
    layers = len({match[1] for key in weights if (match := re.match(r"layers\.(\d+)\.", key))})
    converted = {"slow.norm.weight": weights.pop("norm.weight")}
    for layer in (f"layers.{number}" for number in range(layers)):
        if f"{layer}.attention.wq.weight" in weights:
            parts = [weights.pop(f"{layer}.attention.w{part}.weight") for part in "qkv"]
            weights[f"{layer}.attention.wqkv.weight"] = torch.cat(parts)
        for name in _BLOCK_LAYERS:
            converted[f"slow.{layer}.{name}.weight"] = weights.pop(f"{layer}.{name}.weight")

    count = config["num_codebooks"]
    values = config["codebook_size"] if count else 0
    sizes = [config["vocab_size"], *[values] * count]
    converted["embeddings.weight"], *tables = weights.pop("embeddings.weight").split_with_sizes(sizes)
    converted["output.weight"], *heads = weights.pop("output.weight").split_with_sizes(sizes)
    converted |= {f"codebook_outputs.{number}.weight": head for number, head in enumerate(heads)}
    if tables:
        converted["codebook_embeddings.weight"] = torch.cat(tables)

    width, query_heads = len(converted["slow.norm.weight"]), config["n_head"]
    key_and_value_rows = len(converted["slow.layers.0.attention.wqkv.weight"]) - width
    kv_heads, rest = divmod(key_and_value_rows * query_heads, 2 * width)
    if rest or config.get("n_local_heads", -1) not in (-1, None, kv_heads):
        raise ValueError
    return converted, {
        "prompt": "fish",
        "tokenizer": None,
        "front_end": None,
        "width": width,
        "layers": layers,
        "fast_layers": 0,
        "heads": query_heads,
        "kv_heads": kv_heads,
        "feed_forward": len(converted["slow.layers.0.feed_forward.w1.weight"]),
        "rope_base": config.get("rope_base", 10_000),
        "norm_eps": config.get("norm_eps", 1e-5),
        "codebooks": count,
        "codebook_size": values - FIRST_CODE,
    }
