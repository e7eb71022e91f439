"""A text's embedding as the weighted sum of its tokens' embeddings. B texts, D width."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import to_device
from graftwork_retrieval.data.prepared import Texts
from graftwork_retrieval.model import leading_dimensions


class StaticEncoder(nn.Module):
    """One encoder for queries and documents. The `unknown` token is ignored, as in model2vec."""

    cosine = True

    def __init__(self, embeddings: Tensor, weights: Tensor, unknown: int | None) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(embeddings)
        # The weights are separate parameters. Otherwise, the optimizer's noise would swamp a frequent token's small
        # row.
        self.log_weights = nn.Parameter(weights.log())
        self.width = embeddings.shape[1]
        self._unknown = -1 if unknown is None else unknown

    def forward(self, texts: Texts) -> Tensor:
        """Return normalised embeddings [B, D]."""
        weights = self.log_weights.index_select(0, texts.ids).exp() * (texts.ids != self._unknown)
        starts = texts.packing.offsets[:-1].long()
        sums = F.embedding_bag(texts.ids, self.embeddings, starts, mode="sum", per_sample_weights=weights)
        return F.normalize(sums.float(), dim=1)

    @torch.no_grad()
    def encode(
        self, texts: Sequence[np.ndarray], side: str, width: int | None = None, progress: str | None = None
    ) -> Tensor:
        """Like `BiEncoder.encode`."""
        embeddings = self(to_device(Texts.of(texts), self.embeddings.device)) if len(texts) else self.embeddings[:0]
        return leading_dimensions(embeddings, width, cosine=True)

    @torch.no_grad()
    def table(self) -> Tensor:
        """The weighted embeddings [tokens, D].

        Their plain mean over a text has the direction of the text's embedding.
        """
        is_known = torch.arange(len(self.embeddings), device=self.embeddings.device) != self._unknown
        return self.embeddings * (self.log_weights.exp() * is_known)[:, None]
