"""A multilayer perceptron over a row's columns. B rows, E embedding width."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graftwork_layers import Dense, Layer, activation, output_shape, periodic
from graftwork_tabular.encoding import NO_PHASE, UNKNOWN, Encoding
from graftwork_tabular.settings import TabularSettings


class TableModel(Layer):
    def __init__(self, encoding: Encoding, settings: TabularSettings) -> None:
        super().__init__()
        categories, texts = (len(encoding.layout.of_kind(kind)) for kind in ("category", "text"))
        size = settings.embedding_width
        self.categories = _embedding(len(encoding.categories), size) if categories else None
        self.words = _embedding(len(encoding.words), size) if texts else None
        numbers = len(encoding.scaled) + len(encoding.quantiles) + len(encoding.gaps)
        width = numbers + 2 * len(encoding.circles) + (categories + texts) * size

        initializer = {**settings.initializer_arguments, "name": settings.initializer}
        self.blocks = nn.ModuleList()
        for hidden in settings.hidden:
            unit = activation(settings.activation)
            # A gated unit halves its input, which must then be twice as wide.
            expansion = 2 * hidden // output_shape(unit, [2 * hidden])[0]
            dense = Dense(width, expansion * hidden, weight_initializer=initializer)
            self.blocks.append(nn.Sequential(dense, unit, nn.Dropout(settings.dropout)))
            width = hidden
        self.head = Dense(width, len(encoding.classes) or 1)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Class scores [B, classes], or the standardised target [B]."""
        phases = batch["phases"]
        present = phases != NO_PHASE  # a missing value is put at the centre of the circle
        parts = [batch["numbers"], periodic(phases, 1) * present, periodic(phases - 0.25, 1) * present]
        if self.categories is not None:
            parts.append(self.categories(batch["categories"]).flatten(1))
        if self.words is not None:
            parts.append(_means(self.words(batch["words"]), batch["word_counts"]).flatten(1))
        states = torch.cat(parts, 1)
        for block in self.blocks:
            states = block(states)
        scores: Tensor = self.head(states)
        return scores.float()


def _embedding(learned: int, size: int) -> nn.Embedding:
    """The unknown id stays zero. The others start small, so that a rare value adds little noise."""
    table = nn.Embedding(1 + learned, size, padding_idx=UNKNOWN)
    nn.init.normal_(table.weight[1:], std=0.1)
    return table


def _means(words: Tensor, counts: Tensor) -> Tensor:
    """Average each cell's word embeddings: all words concatenated [N, E], counts [B, texts] -> [B, texts, E]."""
    cells = torch.repeat_interleave(counts.flatten(), output_size=len(words))
    sums = words.new_zeros(counts.numel(), words.shape[1]).index_add(0, cells, words)
    return sums.unflatten(0, counts.shape) / counts.clamp(min=1)[..., None]
