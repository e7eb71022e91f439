"""`--format transformers`, and what every export of a transformers model needs."""

from __future__ import annotations

import json
import math
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from graftwork import Exporter, Run
from graftwork_hf.loading import quiet

_PRIVATE_KEYS = {"name_or_path", "_name_or_path", "cache_dir", "token", "use_auth_token", "hf_token", "api_key"}
_VOCABULARY_KEYS = ("_token", "_tokens", "_tokens_decoder", "id2label", "label2id")
"""Endings of the keys that hold the model's own words, which may look like paths."""


class TransformersExporter(Exporter):
    """For a task whose model is a transformers causal language model, and which has a `tokenizer`.

    The reloaded tokenizer and model are compared on `text`; put any tokens that the task has added in it.
    """

    def __init__(self, text: str = "One, two: what comes next?") -> None:
        self._text = text

    def write(self, run: Run, path: Path) -> None:
        task: Any = run.task
        model: Any = run.merged()
        # An adapter on one of two tied layers has untied them.
        model.config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        save_for_export(path, model, task.tokenizer)

    @torch.no_grad()
    def verify(self, run: Run, path: Path) -> float:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        task: Any = run.task
        ours, theirs = (
            torch.tensor([tokenizer.encode(self._text)], device=run.device)
            for tokenizer in (task.tokenizer, AutoTokenizer.from_pretrained(path))
        )
        if not torch.equal(ours, theirs):
            return math.inf
        with quiet():
            reloaded = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, use_kernels=False).to(run.device)
        return relative_error(reloaded(theirs).logits, run.model(ours).logits)


def relative_error(exported: Tensor, trained: Tensor) -> float:
    """The largest relative error among the vectors along the last axis. Infinite for NaN or another shape."""
    if exported.shape != trained.shape:
        return math.inf
    errors = (exported - trained).norm(dim=-1) / trained.norm(dim=-1).clamp(min=1e-12)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def save_for_export(folder: Path, *parts: Any) -> None:
    """Call `save_pretrained` on each model, tokenizer or configuration, and leave no path or access token in `folder`.

    transformers writes back every key that it loaded, and those may name folders on the machine that made the model.
    """
    with quiet():
        for part in parts:
            part.save_pretrained(folder)
    for file in folder.glob("*config.json"):
        config = json.loads(file.read_text(encoding="utf-8"))
        file.write_text(json.dumps(_public(config), indent=2) + "\n", encoding="utf-8")


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return [_public(entry) for entry in value if not _is_absolute_path(entry)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, entry in value.items():
        if key in _PRIVATE_KEYS:
            continue
        if key.endswith(_VOCABULARY_KEYS):
            kept[key] = entry
        elif not _is_absolute_path(entry):
            kept[key] = _public(entry)
    return kept


def _is_absolute_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return any(path.is_absolute() and path.name for path in (PurePosixPath(value), PureWindowsPath(value)))
