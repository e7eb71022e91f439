"""The bi-encoder that a static model learns from, and the student's initial weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Inference
from graftwork_retrieval.pretrained.recipe import Side
from graftwork_retrieval.static.tokens import StaticTokens
from graftwork_retrieval.task import Retrieval

_FIRST_TOKENS = 32_768
"""In a larger vocabulary, only the first tokens and those in the corpus are embedded. The others start at zero."""
_SMOOTHING = 1e-3
"""A token with this share of the corpus gets half the weight of a rare one (Arora, Liang and Ma, 2017)."""


class Teacher:
    def __init__(self, task: Retrieval, device: torch.device) -> None:
        self._task = task
        self._runtime = Inference(device)
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            model = task.build().eval()
        if "base" in task.assets:  # the teacher is a run
            task.load_base(model, task.assets.load_tensors("base"))
        self._model = self._runtime.place(model)

    def embed(self, texts: Sequence[str], side: Side, width: int | None = None) -> Tensor:
        with self._runtime.inferring():
            return self._task.embed(self._model, texts, side, width)

    def initial_weights(
        self, tokens: StaticTokens, queries: Sequence[str], passages: Sequence[str]
    ) -> dict[str, Tensor]:
        """Return each token's initial embedding and weight, and the centres of the teacher's query and document
        embeddings.

        Models such as e5 put all texts close to one point. A sum of tokens could keep the right distance from that
        point only for texts of one length, so the student learns the differences from it.
        """
        size = tokens.backend.get_vocab_size()
        counts = np.bincount(np.concatenate(tokens(passages)[0]), minlength=size)
        chosen = np.flatnonzero((counts > 0) | (np.arange(size) < _FIRST_TOKENS))
        # Embed each token on its own, between the special tokens that surround a text.
        template = tokens.tokenizer("a")["input_ids"]
        word = tokens(["a"])[0][0]
        start = template.index(word[0])
        alone = [np.array([*template[:start], token, *template[start + len(word) :]]) for token in chosen]
        with self._runtime.inferring():
            embedded = self._model.encode(alone, "document", progress="Encoding").cpu()
        embeddings = torch.zeros(size, embedded.shape[1])
        embeddings[chosen] = F.normalize(embedded - embedded.mean(0), dim=1)

        query_embeddings = self.embed(queries[:512], "query").cpu()
        documents = self.embed(passages[:128], "document").cpu()
        return {
            "embeddings": embeddings,
            "weights": torch.from_numpy(_SMOOTHING / (_SMOOTHING + counts / counts.sum())).float(),
            "query": query_embeddings.mean(0),
            "document": documents.mean(0),
            "radius": (query_embeddings - query_embeddings.mean(0)).norm(dim=1).mean(),
        }
