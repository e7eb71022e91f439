"""A folder for sentence-transformers' `CrossEncoder`, which transformers loads as well."""

from __future__ import annotations

import copy
import itertools
from pathlib import Path
from typing import Any

import torch

from graftwork import Exporter, Run
from graftwork_hf import quiet, relative_error, save_for_export
from graftwork_retrieval import export
from graftwork_retrieval.cross_encoder.scoring import score_texts


class CrossEncoderExporter(Exporter):
    def write(self, run: Run, path: Path) -> None:
        export.require("sentence-transformers", "sentence_transformers")
        task: Any = run.task
        classifier: Any = run.merged().classifier
        # So that `predict` gives our scores, whatever the base model asked for.
        classifier.config.sentence_transformers = {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
        vars(classifier.config).pop("sbert_ce_default_activation_function", None)
        tokenizer = copy.deepcopy(task.tokenizer)
        tokenizer.model_max_length = task.tokens.max_length
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        save_for_export(path, classifier, tokenizer)

    def verify(self, run: Run, path: Path) -> float:
        from sentence_transformers import CrossEncoder

        task: Any = run.task
        model: Any = run.model
        # The long text still exceeds the limit. Any more of it would only be slow, since tokenizers keeps every
        # combination of the two sides' overflowing parts.
        texts = [text[: 8 * task.tokens.max_length] for text in export.TEXTS]
        pairs = list(itertools.product(texts[::2], texts))
        queries, passages = zip(*pairs, strict=True)
        with quiet():
            loaded = CrossEncoder(str(path), device="cpu", local_files_only=True, model_kwargs={"use_kernels": False})
        theirs = loaded.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
        with run.inferring():
            ours = score_texts(model, task.tokens, list(queries), list(passages))
        return relative_error(theirs, ours)
