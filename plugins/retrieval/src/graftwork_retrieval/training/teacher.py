"""A cross-encoder's scores of each example's passages, for distillation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from graftwork import Context, Dataset
from graftwork_retrieval.cross_encoder.scoring import Reranker
from graftwork_retrieval.data import prepared


class Teacher:
    def __init__(self, name: str, device: torch.device, max_length: int) -> None:
        self.reranker = Reranker(name, device=device, max_length=max_length, place="task.teacher")
        self._last: tuple[list[tuple[int, int]], Tensor] | None = None

    def scores(self, dataset: Dataset, shared: Mapping[str, Tensor], limit: int | None, context: Context) -> Tensor:
        """Return scores [examples, largest group], in the order of `prepared.group_of` and padded with NaN."""
        links = prepared.links_of(dataset)
        groups = [prepared.group_of(index, dataset, shared, limit)[0] for index in range(len(dataset))]
        pairs = [(index, row) for index, rows in enumerate(groups) for row in rows.tolist()]
        # Scores are reused only if all pairs are the same. Rounding depends on the batch, and a resumed run must match.
        if self._last is None or self._last[0] != pairs:
            share = [pairs[place] for place in context.share(len(pairs))]
            queries = [dataset.get("text", index) for index, _ in share]
            logits = self.reranker.score(queries, links.texts(row for _, row in share), "Teacher")
            self._last = pairs, torch.cat(context.gather(logits))
        sizes = np.array([len(rows) for rows in groups])
        scores = torch.full((len(groups), sizes.max()), torch.nan)
        scores[torch.from_numpy(np.arange(sizes.max()) < sizes[:, None])] = self._last[1]
        return scores
