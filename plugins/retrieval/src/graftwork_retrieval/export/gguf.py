"""A BERT-family retriever as one GGUF file, for llama.cpp and Ollama."""

from __future__ import annotations

import base64
import json
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Exporter, Run, UserError, pack
from graftwork_hf import relative_error
from graftwork_retrieval import export
from graftwork_retrieval.pretrained.bert import ARCHITECTURES, Bert, bert_weights
from graftwork_retrieval.pretrained.encoders import load_encoder_config
from graftwork_retrieval.pretrained.pooling import pool_packed

log = logging.getLogger("graftwork")

_PROGRAM = "llama-embedding"
_NAMES = {
    "words": "token_embd",
    "positions": "position_embd",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attended": "attn_output",
    "attended_norm": "attn_output_norm",
    "up": "ffn_up",
    "down": "ffn_down",
    "norm": "layer_output_norm",
}
_TEXTS = [*export.TEXTS[:3], "a long text, 12 words " * 3 + "and its end"]
"""These are short, because llama.cpp refuses a long text instead of truncating it."""


class GgufExporter(Exporter):
    tolerance = 0.02
    """llama.cpp approximates GELU, from a table of 16-bit numbers."""

    def write(self, run: Run, path: Path) -> None:
        export.require("gguf", "gguf")
        import gguf

        task: Any = run.task
        model: Any = run.merged()
        tower = model.tower("document")
        weights, sizes = bert_weights(tower.encoder)
        inner, width = weights["layers.0.up.weight"].shape
        writer = gguf.GGUFWriter(path, "bert")
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_context_length(len(weights["positions.weight"]))
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(inner)
        writer.add_block_count(sizes["layers"])
        writer.add_head_count(sizes["heads"])
        writer.add_layer_norm_eps(sizes["epsilon"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType[tower.pooling[0].upper()])
        _add_tokenizer(writer, task.tokenizer, len(weights["words.weight"]))
        writer.add_token_type_count(2)
        # The first token type's embedding has been added to the position embeddings.
        writer.add_tensor("token_types.weight", np.zeros((2, width), np.float32))
        for name, weight in weights.items():
            writer.add_tensor(_gguf_name(name), weight.detach().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        for side, recipe in task.recipe.towers.items():
            if recipe.prefix:
                log.info('GGUF does not store prefixes. Put "%s" before each %s yourself.', recipe.prefix, side)

    def verify(self, run: Run, path: Path) -> float:
        task: Any = run.task
        with run.inferring():
            trained = task.embed(run.model, _TEXTS, "document")
        if shutil.which(_PROGRAM):
            found = _embed_with_llama_cpp(path, [task.recipe.towers["document"].prefix + text for text in _TEXTS])
        else:
            log.info(
                "%s of llama.cpp is not installed, so the file's weights are checked, and not its tokenizer.", _PROGRAM
            )
            found = _embed_with_stored_weights(path, run)
        return relative_error(F.normalize(found, dim=1) if task.recipe.cosine else found, trained)


def fits_gguf(task: Any) -> bool:
    """Whether the run is a single BERT-like encoder with mean or first-token pooling, and no layers after that."""
    tower = task.recipe.towers["document"]
    tokens = task.tokens["document"]
    has_more = (
        task.recipe.separate or tower.stages or tower.chat or task.settings.layer_norm or task.settings.projection
    )
    if has_more or tower.pooling not in (("mean",), ("cls",)) or not tower.pools_prefix or not tokens.tokenizer.is_fast:
        return False
    config = load_encoder_config(task.base, tower.folder, tower.adapted)
    tokenizer = tokens.tokenizer
    # With a WordPiece tokenizer, llama.cpp converts every text to lower case.
    is_word_piece = type(tokenizer.backend_tokenizer.model).__name__ == "WordPiece"
    is_cased = is_word_piece and tokenizer.tokenize("A") != tokenizer.tokenize("a")
    return config.model_type in ARCHITECTURES and config.hidden_act == "gelu" and not is_cased


def _gguf_name(name: str) -> str:
    *place, layer, kind = name.split(".")
    if not place:
        return f"{'token_embd_norm' if layer == 'norm' else _NAMES[layer]}.{kind}"
    return f"blk.{place[1]}.{_NAMES[layer]}.{kind}"


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    from gguf import TokenType

    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    model = saved["model"]
    special = set(tokenizer.all_special_ids)
    normalizers = (saved["normalizer"] or {}).get("normalizers") or [saved["normalizer"] or {}]
    tokens = [token or f"[PAD{row}]" for row, token in enumerate(tokenizer.convert_ids_to_tokens(list(range(size))))]
    if model["type"] == "WordPiece":
        writer.add_tokenizer_model("bert")
        # llama.cpp marks the tokens that start a word, whereas WordPiece marks those that continue one.
        marked = (token[2:] if token.startswith("##") else f"▁{token}" for token in tokens)
        tokens = [tokens[row] if row in special else token for row, token in enumerate(marked)]
    elif model["type"] == "Unigram":
        writer.add_tokenizer_model("t5")
        scores = [score for _, score in model["vocab"]]
        writer.add_token_scores(scores + [min(scores)] * (size - len(scores)))
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        for charsmap in filter(None, (each.get("precompiled_charsmap") for each in normalizers)):
            writer.add_precompiled_charsmap(base64.b64decode(charsmap))
    elif model["type"] == "BPE":
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("roberta-bpe")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:
        raise UserError(f"--format gguf: llama.cpp has no {model['type']} tokenizer. Export it as onnx.")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if row in special else TokenType.NORMAL for row in range(size)])
    first, *_, last = tokenizer("a")["input_ids"]
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)


def _embed_with_llama_cpp(path: Path, texts: list[str]) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        (prompts := Path(folder, "texts.txt")).write_text("\n".join(texts), encoding="utf-8", newline="")
        options = ["--embd-output-format", "array", "--embd-normalize", "-1", "--parallel", "1"]
        done = subprocess.run([_PROGRAM, "-m", path, "-f", prompts, *options], capture_output=True, check=False)
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
        raise UserError(f"--format gguf: {_PROGRAM} cannot run the export ({' '.join(message)}). Update llama.cpp.")
    log.info("The export was run by llama.cpp.")
    return torch.tensor(json.loads(done.stdout))


@torch.no_grad()
def _embed_with_stored_weights(path: Path, run: Run) -> Tensor:
    from gguf import GGUFReader

    task: Any = run.task
    merged: Any = run.merged()
    tower = merged.tower("document")
    expected, sizes = bert_weights(tower.encoder)
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader(path).tensors}
    bert = Bert({name: stored[_gguf_name(name)] for name in expected}, sizes)
    ids, packing = pack(task.tokens["document"](_TEXTS)[0])
    return pool_packed(bert(ids.long(), packing), tower.pooling, packing, 0)
