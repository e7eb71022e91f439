"""Scoring pairs with a reranker that the user names: a hub name, a model's folder, or a run of `rerank`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import graftwork
from graftwork import Inference, UserError
from graftwork_hf import load_config
from graftwork_retrieval.cross_encoder.model import CrossEncoder, PairTokens, is_classifier, load_classifier
from graftwork_retrieval.pretrained.model_names import as_base, errors_naming, is_run

_PAIRS_AT_ONCE = 4096


class Reranker:
    """A cross-encoder, loaded for scoring.

    `max_length` limits the tokens in a pair. `place` is the flag or setting that named the model, for error messages.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        max_length: int | None = None,
        place: str = "--rerank",
    ) -> None:
        self._runtime: graftwork.Run | Inference
        with errors_naming(place, name), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            if is_run(name):
                self._runtime = run = graftwork.load(name, device=device, precision=precision)
                if (task := run.manifest()["settings"]["task"]["name"]) != "rerank":
                    raise UserError(f'{place} {name}: this is a run of "{task}". Give a run of rerank, or a model.')
                self.tokens: PairTokens = run.task.tokens  # type: ignore[attr-defined]
                self.model: Any = run.predictor
            else:
                base = as_base(name)
                if not is_classifier(load_config(base)):
                    raise UserError(
                        f"{place} {name}: this is not a cross-encoder; it has no head that scores a pair. "
                        "Give one such as cross-encoder/ms-marco-MiniLM-L6-v2, or train one with the task rerank."
                    )
                self._runtime = Inference(device, precision)
                self.tokens = PairTokens(base)
                self.model = self._runtime.place(CrossEncoder(load_classifier(base)))
        self.tokens.max_length = min(self.tokens.max_length, max_length or self.tokens.max_length)

    def score(self, queries: Sequence[str], passages: Sequence[str], progress: str | None = None) -> Tensor:
        """Return the logit of each (query, passage) pair, on the CPU. `progress` is the label of a progress bar."""
        with self._runtime.inferring():
            return score_texts(self.model, self.tokens, queries, passages, progress)

    def probabilities(self, queries: Sequence[str], passages: Sequence[str]) -> list[float]:
        return self.score(queries, passages).double().sigmoid().tolist()


def score_texts(
    model: CrossEncoder,
    tokens: PairTokens,
    queries: Sequence[str],
    passages: Sequence[str],
    progress: str | None = None,
) -> Tensor:
    parts = [slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(queries), _PAIRS_AT_ONCE)]
    logits = [model.score(tokens(queries[part], passages[part]), progress).cpu() for part in parts]
    return torch.cat(logits) if logits else torch.empty(0)
