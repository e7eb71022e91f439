"""The bi-encoder that a static model learns from, and the student's first weights. V tokens, D width."""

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
"""Of a larger vocabulary, only these and the corpus's are embedded. The others start as zeros."""
_SMOOTHING = 1e-3
"""A token with this share of the corpus gets half the weight of a rare one (Arora, Liang and Ma, 2017)."""


class Teacher:
    def __init__(self, task: Retrieval, device: torch.device) -> None:
        self._task, self._runtime = task, Inference(device)
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            model = task.build().eval()
        if "base" in task.assets:  # a run's
            task.load_base(model, task.assets.load_tensors("base"))
        self._model = self._runtime.place(model)

    def embed(self, texts: Sequence[str], side: Side, width: int | None = None) -> Tensor:
        with self._runtime.inferring():
            return self._task.embed(self._model, texts, side, width)

    def first_weights(self, tokens: StaticTokens, queries: Sequence[str], passages: Sequence[str]) -> dict[str, Tensor]:
        """Each token's embedding and weight, and where the teacher's embeddings of each side lie.

        Models such as e5 put all texts close to one point. A sum of tokens could keep its distance from that point
        only for texts of one length, so the student learns the differences from it.
        """
        size = tokens.backend.get_vocab_size()
        counts = np.bincount(np.concatenate(tokens(passages)[0]), minlength=size)
        chosen = np.flatnonzero((counts > 0) | (np.arange(size) < _FIRST_TOKENS))
        # A token alone, between the special tokens of a text.
        around, word = tokens.tokenizer("a")["input_ids"], tokens(["a"])[0][0]
        start = around.index(word[0])
        alone = [np.array([*around[:start], token, *around[start + len(word) :]]) for token in chosen]
        with self._runtime.inferring():
            embedded = self._model.encode(alone, "document", quiet=False).cpu()
        embeddings = torch.zeros(size, embedded.shape[1])
        embeddings[chosen] = F.normalize(embedded - embedded.mean(0), dim=1)

        asked, documents = self.embed(queries[:512], "query").cpu(), self.embed(passages[:128], "document").cpu()
        return {
            "embeddings": embeddings,
            "weights": torch.from_numpy(_SMOOTHING / (_SMOOTHING + counts / counts.sum())).float(),
            "query": asked.mean(0),
            "document": documents.mean(0),
            "radius": (asked - asked.mean(0)).norm(dim=1).mean(),
        }
