"""`--format transformers`: the merged model and its tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from graftwork import Exporter, Run
from graftwork_hf.loading import quiet


class TransformersExporter(Exporter):
    """For a task whose model is a transformers causal language model, and which has a `tokenizer`.

    The reloaded tokenizer and model are compared on `text`; put any tokens that the task has added in it.
    """

    def __init__(self, text: str = "One, two: what comes next?") -> None:
        self._text = text

    def write(self, run: Run, path: Path) -> None:
        task: Any = run.task
        model: Any = run.merged()
        # An adapter on one of two tied layers has parted them.
        model.config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        with quiet():
            model.save_pretrained(path)
        task.tokenizer.save_pretrained(path)

    @torch.no_grad()
    def verify(self, run: Run, path: Path) -> float:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        task: Any = run.task
        ours, theirs = (
            torch.tensor([tokenizer.encode(self._text)], device=run.device)
            for tokenizer in (task.tokenizer, AutoTokenizer.from_pretrained(path))
        )
        if not torch.equal(ours, theirs):
            return float("inf")
        with quiet():
            reloaded = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, use_kernels=False).to(run.device)
        return float((reloaded(theirs).logits - run.model(ours).logits).abs().max())
