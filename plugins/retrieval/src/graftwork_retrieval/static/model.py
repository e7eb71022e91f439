"""A text's embedding as the weighted sum of its tokens' embeddings. B texts, D width."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import UserError, to_device
from graftwork_retrieval.data.prepared import Texts


class StaticEncoder(nn.Module):
    """Queries and documents share it. The `unknown` token counts for nothing, as in model2vec."""

    cosine = True

    def __init__(self, embeddings: Tensor, weights: Tensor, unknown: int | None) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(embeddings)
        # Apart from the embeddings, so that a frequent token's small row does not drown in the optimizer's noise.
        self.log_weights = nn.Parameter(weights.log())
        self.width, self._unknown = embeddings.shape[1], -1 if unknown is None else unknown

    def forward(self, texts: Texts) -> Tensor:
        """[B, D], of length 1"""
        weights = self.log_weights.index_select(0, texts.ids).exp() * (texts.ids != self._unknown)
        starts = texts.packing.offsets[:-1].long()
        sums = F.embedding_bag(texts.ids, self.embeddings, starts, mode="sum", per_sample_weights=weights)
        return F.normalize(sums.float(), dim=1)

    @torch.no_grad()
    def encode(self, texts: Sequence[np.ndarray], side: str, width: int | None = None, quiet: bool = True) -> Tensor:
        """As `BiEncoder.encode`."""
        if width and width > self.width:
            raise UserError(f"dimensions: the embeddings have {self.width}, not {width}. Lower it.")
        if not len(texts):
            return self.embeddings.new_zeros(0, width or self.width)
        return F.normalize(self(to_device(Texts.of(texts), self.embeddings.device))[:, :width], dim=1)

    @torch.no_grad()
    def table(self) -> Tensor:
        """[tokens, D]: rows whose plain mean has the direction of a text's embedding."""
        is_known = torch.arange(len(self.embeddings), device=self.embeddings.device) != self._unknown
        return self.embeddings * (self.log_weights.exp() * is_known)[:, None]
