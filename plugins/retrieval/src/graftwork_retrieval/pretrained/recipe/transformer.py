"""The part of a recipe that comes before pooling: the encoder's folder, its length and its chat template."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NoReturn

from graftwork import Base
from graftwork_hf import load_tokenizer
from graftwork_retrieval.pretrained import encoders
from graftwork_retrieval.pretrained.recipe import Chat, Side, Stage, TowerRecipe
from graftwork_retrieval.pretrained.recipe.files import base_error, config_of, is_relik, positions_of
from graftwork_retrieval.settings import EncoderSettings

log = logging.getLogger("graftwork")

_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_LOADING_KEYS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_KNOWN_KEYS = {
    *_LOADING_KEYS,
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs", "query_expansion"),
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
}
_HARMLESS = {
    *("padding", "padding_side", "pad_to_multiple_of", "return_tensors"),
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"),
}
"""Options that change how an embedding is computed, but not its value."""
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


def read_plain(base: Base, settings: EncoderSettings) -> tuple[TowerRecipe, str]:
    """Read a plain transformers model, which has no sentence-transformers files. Also return its similarity."""
    tower, config, tokenizer = _read_encoder(base, "")
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification") and not settings.pooling:
        raise base_error(
            base,
            f"this is a cross-encoder or a classifier ({architecture}), which gives scores and no embeddings. "
            "Use a bi-encoder; or, to build one from its backbone, set task.pooling=mean.",
        )
    if tokenizer.chat_template:
        tower = replace(tower, chat=Chat(_wants_parts(config, tokenizer), {}, keeps_ending=True))
    if config.model_type == "dpr":
        log.warning("--base %s: this is one of DPR's two encoders, and both sides start from it.", base.name)
        return replace(tower, pooling=("cls",)), "dot"
    if is_relik(config.to_dict()):
        stages = [Stage("LayerNorm", "", {"weights": "layer_norm_layer"})]
        if width := getattr(config, "projection_dim", None):
            dense = {"in_features": config.hidden_size, "out_features": width, "activation_function": "Identity"}
            stages += [Stage("Dense", "", dense | {"weights": "projection.0"})]
            stages += [Stage("LayerNorm", "", {"weights": "projection.1"})]
        return replace(tower, stages=stages), "dot"
    if architecture.endswith("ForCausalLM") and getattr(config, "is_causal", True):
        return replace(tower, pooling=("lasttoken",)), "cosine"
    return tower, "cosine"


def read_transformer(base: Base, folder: str, side: Side, unused: list[str]) -> TowerRecipe:
    """Read a sentence-transformers `Transformer` module."""
    files = (config_of(base, folder, f"sentence_{family}_config.json") for family in _FAMILIES)
    module_config = next(filter(None, files), dict[str, Any]())
    _refuse_unsupported(base, module_config)
    unused += [f"{key} in sentence_bert_config.json" for key in module_config if key not in _KNOWN_KEYS]

    tower, config, tokenizer = _read_encoder(base, folder)
    processing = module_config.get("processing_kwargs") or {}
    chat_options = dict(processing.get("chat_template", {}))
    lengths = (
        chat_options.pop("max_length", None),
        processing.get("text", {}).get("max_length"),
        processing.get("common", {}).get("max_length"),
        module_config.get(f"{side}_length"),
        module_config.get("max_seq_length"),
        tower.max_length,
    )
    length = int(min(next(filter(None, lengths)), tower.positions))
    tower = replace(tower, max_length=length, lower_case=bool(module_config.get("do_lower_case")))
    if message := module_config.get("modality_config", {}).get("message"):
        if not tokenizer.chat_template:
            raise base_error(base, "its texts go through a chat template, which its tokenizer lacks. Copy it again.")
        form = message.get("format", "auto")
        structured = _wants_parts(config, tokenizer) if form == "auto" else form == "structured"
        keeps_ending = chat_options.pop("restore_suffix", True)
        options = {key: value for key, value in chat_options.items() if key not in (*_HARMLESS, "truncation")}
        tower = replace(tower, chat=Chat(structured, options, keeps_ending))
    return tower


def _read_encoder(base: Base, folder: str) -> tuple[TowerRecipe, Any, Any]:
    """Return the encoder's basic recipe, its transformers configuration and its tokenizer."""
    adapted = encoders.find_adapted(base, folder)
    config = encoders.load_encoder_config(base, folder, adapted)
    tokenizer = load_tokenizer(*encoders.tokenizer_place(base, folder, adapted))
    positions = positions_of(config)
    length = int(min(tokenizer.model_max_length, positions))
    return TowerRecipe(folder, length, positions, adapted=adapted), config, tokenizer


def _wants_parts(config: Any, tokenizer: Any) -> bool:
    """Whether the chat template takes a list of parts as content. This is the test that sentence-transformers uses."""
    if config.model_type in _ALWAYS_FLAT:
        return False
    template = tokenizer.chat_template
    return not isinstance(template, str) or any(sign in template for sign in _SIGNS_OF_PARTS)


def _refuse_unsupported(base: Base, module_config: dict[str, Any]) -> None:
    def refuse(what: str) -> NoReturn:
        raise base_error(base, f"sentence_bert_config.json has {what}, which is not supported. Use a model without it.")

    for key, usual in (("transformer_task", "feature-extraction"), ("module_output_name", "token_embeddings")):
        if module_config.get(key, usual) != usual:
            refuse(f'the {key} "{module_config[key]}"')
    if module_config.get("query_expansion"):
        refuse("query_expansion")
    modalities = module_config.get("modality_config") or {"text": {}}
    reading = modalities.get("message", modalities.get("text"))
    if reading is None:
        refuse("a modality_config without text")
    for key, usual in (("method", "forward"), ("method_output_name", "last_hidden_state")):
        if reading.get(key, usual) not in (usual, [usual]):
            refuse(f'the {key} "{reading[key]}" in modality_config')
    for key in _LOADING_KEYS:
        for option in (module_config.get(key) or {}).keys() - _HARMLESS:
            refuse(f"{key}.{option}")
    for part in ("text", "common"):
        for option, value in (module_config.get("processing_kwargs") or {}).get(part, {}).items():
            cuts_as_usual = option == "truncation" and value in (True, "longest_first", "only_first")
            if option not in (*_HARMLESS, "max_length") and not cuts_as_usual:
                refuse(f"processing_kwargs.{part}.{option}")
