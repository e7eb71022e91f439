"""Imports a folder that Inworld's TTS trainer wrote."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graftwork import Assets, Base, Imported, UserError
from graftwork_hf import load_config, load_tokenizer, pin_revision, read_json
from graftwork_text2semantic.checkpoints import count_tokens, read_weights
from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.prompts import INWORLD
from graftwork_text2semantic.texts import TOKENIZER

CONFIG = "model"
"""The asset folder with the model's configuration. The weights that Inworld's training began from are not needed."""

_WRAPPERS = re.compile(r"^((_forward_module|_orig_mod|module)\.)*(base_model\.model\.)?|base_layer\.|_orig_mod\.")


def import_inworld(path: Path, assets: Assets) -> Imported | None:
    """`path` is the folder, or one of its checkpoints. Returns `None` if it is in another layout."""
    from transformers import AutoModelForCausalLM

    folder = path if path.is_dir() else path.parent
    training = read_json(Base(str(folder)), "training_config.json")
    if training is None or (path.is_dir() and (folder / "config.json").exists() and not any(folder.glob("*.pt"))):
        return None
    try:
        name, lora = str(training["modeling"]["parameters"]["model_name"]), training.get("lora") or {}
    except (KeyError, TypeError) as error:
        place = folder / "training_config.json"
        raise UserError(f"{place}: modeling.parameters.model_name is missing. Add the base model's name.") from error
    weights = read_weights(_latest_checkpoint(path), "model")
    tokenizer = load_tokenizer(Base(str(folder)))
    codebooks = Codebooks(1, count_tokens(tokenizer, INWORLD.code, path))
    if missing := sorted(set(INWORLD.controls) - set(tokenizer.get_vocab())):
        raise UserError(f"--base {path}: its tokenizer lacks {missing[0]}. Put the trained model's tokenizer there.")

    local = next((place for place in (folder, folder / name, Path(name)) if (place / "config.json").is_file()), None)
    try:
        config = load_config(Base(str(local)) if local else Base(name, pin_revision(name)))
    except UserError as error:
        raise UserError(
            f"--base {path}: it was trained from {name}. Put that model's config.json in it.\n{error}"
        ) from error
    config.get_text_config().vocab_size = len(tokenizer)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    weights = _merge_lora({_WRAPPERS.sub("", key): value for key, value in weights.items()}, lora, skeleton, path)
    shapes = {key: value.shape for key, value in skeleton.state_dict().items()}
    for key in sorted(shapes.keys() | weights.keys()):
        if key not in weights or shapes.get(key) != weights[key].shape:
            raise UserError(
                f"--base {path}: the weight {key} does not fit {name} with this tokenizer's {len(tokenizer):,} "
                "tokens. The checkpoint, the tokenizer and training_config.json must come from one training."
            )
    config.save_pretrained(assets.folder / CONFIG)
    tokenizer.save_pretrained(assets.folder / TOKENIZER)
    codebooks.save(assets)
    return Imported(weights, {"prompt": "inworld", "front_end": None, "codebooks": 1, "codebook_size": codebooks.size})


def _latest_checkpoint(path: Path) -> Path:
    if not path.is_dir():
        return path
    steps = {int(m[1]): file for file in path.iterdir() if (m := re.fullmatch(r"checkpoint_(\d+)\.pt", file.name))}
    if (path / "final_model.pt").exists():
        return path / "final_model.pt"
    if not steps:
        raise UserError(f"--base {path}: it holds no final_model.pt and no checkpoint_STEP.pt. Copy one there.")
    return steps[max(steps)]


def _merge_lora(weights: dict[str, Tensor], lora: Any, skeleton: nn.Module, path: Path) -> dict[str, Tensor]:
    """Fold PEFT's updates into the weights."""
    # Any other weight of an adapter, such as DoRA's, stays, and is then refused as one that the model lacks.
    merged = {key: value for key, value in weights.items() if not re.search(r"\.lora_(embedding_)?[AB]\.", key)}
    for key in ("use_rslora", "alpha_pattern"):
        if isinstance(lora, dict) and lora.get(key):
            raise UserError(f"--base {path}: lora.{key} changes its LoRA's scale. Merge the adapter with peft first.")
    for key, down in weights.items():
        if not (match := re.fullmatch(r"(.+)\.lora_(embedding_)?A\..+", key)):
            continue
        try:
            layer, up = match[1], weights[re.sub(r"(lora_(embedding_)?)A", r"\1B", key)]
            delta = up @ down * (lora["lora_alpha"] / len(down))
            # Embeddings and GPT-2's layers keep their weights as [in, out].
            is_linear = isinstance(skeleton.get_submodule(layer), nn.Linear)
            merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + (delta if is_linear else delta.T)
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"--base {path}: cannot merge its LoRA weight {key}. training_config.json must give "
                "lora.lora_alpha, and name the model that was trained."
            ) from error
    return merged
