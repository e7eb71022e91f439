"""A Llama over columns of one text token and K codes. N columns, M frames, D width."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing
from graftwork_text2semantic.initial_embeddings import project
from graftwork_text2semantic.llama.blocks import Shape, Stack
from graftwork_text2semantic.llama.decoding import Decoder
from graftwork_text2semantic.llama.text import UnitEncoder

NO_CODE, END_CODE, FIRST_CODE = 0, 1, 2
"""The values in a codebook row: nothing (in the prompt), the end, or a code plus `FIRST_CODE`."""

NO_UNIT = -1
"""The row of `encode_text` for a column whose text is hidden."""

_EMBEDDING_STD = 0.3


class CodebookLlama(nn.Module):
    """With `fast_layers`, a frame's codes are predicted one after another (dual-AR); without, all at once."""

    def __init__(
        self,
        shape: Shape,
        layers: int,
        fast_layers: int,
        tokens: int,
        codebooks: int,
        codes: int,
        speakers: int,
        symbols: int = 0,
        has_teacher: bool = False,
    ) -> None:
        """`symbols` is the number of the front end's symbols in the aligned layout, and otherwise 0."""
        super().__init__()
        self.codebooks = codebooks
        self.values = FIRST_CODE + codes
        width, rows = shape.width, codebooks * self.values
        self.embeddings = nn.Embedding(tokens, width)
        self.codebook_embeddings = nn.Embedding(rows, width) if codebooks else None
        self.speakers = nn.Embedding(1 + speakers, width) if speakers else None  # row 0: no speaker
        self.slow = Stack(layers, shape)
        self.output = nn.Linear(width, tokens, bias=False)
        dual = fast_layers > 0 and codebooks > 1
        self.fast_embeddings = nn.Embedding(rows - self.values, width) if dual else None
        self.fast = Stack(fast_layers, shape) if dual else None
        self.codebook_outputs = nn.ModuleList(nn.Linear(width, self.values, bias=False) for _ in range(codebooks))
        for module in self.children():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=_EMBEDDING_STD)
        if self.speakers is not None:  # at first, a new speaker changes nothing of what the base model has learned
            nn.init.zeros_(self.speakers.weight)
        self.text = UnitEncoder(symbols, width, min(3 * shape.dropout, 0.5)) if symbols else None
        self.teacher = nn.Parameter(torch.zeros(width)) if has_teacher else None

    @torch.no_grad()
    def initialise_from_codec(self, codec_embeddings: Tensor, token_ids: Tensor | None) -> None:
        """Give similar codes similar embeddings, from the codec's own [K, codes, any].

        Without codebook rows, `token_ids` are the tokens that stand for the codes.
        """
        width = self.embeddings.embedding_dim
        inputs = project(codec_embeddings, width) * _EMBEDDING_STD * 2
        outputs = [project(book, width) * 0.5 * width**-0.5 for book in codec_embeddings]
        if token_ids is not None:
            self.embeddings.weight[token_ids], self.output.weight[token_ids] = inputs[0], outputs[0]
        for head, rows in zip(self.codebook_outputs, outputs, strict=False):
            head.get_parameter("weight")[FIRST_CODE:] = rows
        if self.codebook_embeddings is not None:
            self.codebook_embeddings.weight.view(-1, self.values, width)[:, FIRST_CODE:] = inputs
        if self.fast_embeddings is not None:
            self.fast_embeddings.weight.view(-1, self.values, width)[:, FIRST_CODE:] = project(
                codec_embeddings[:-1], width
            )

    def encode_text(self, units: Tensor, packing: Packing) -> Tensor:
        """[U, symbols of a unit] -> [U + 1, D]. The last row is `NO_UNIT`."""
        assert self.text is not None
        return F.pad(self.text(units, packing), (0, 0, 0, 1))

    def forward(
        self,
        columns: Tensor,
        speakers: Tensor,
        packing: Packing,
        decoder: Decoder | None = None,
        text: Tensor | None = None,
    ) -> Tensor:
        """columns [N, 1 + K], speakers [B] -> [N, D]: the state from which each column's successor is predicted.

        A speaker below 0 is the teacher. In the aligned layout, `text` [N, D] has each column's row of `encode_text`.
        """
        states = self.embeddings(columns[:, 0])
        if text is not None:
            states = states + text
        if self.teacher is not None:
            states = states + (speakers < 0)[packing.sequence, None] * self.teacher
        if self.codebook_embeddings is not None:
            codes = columns[:, 1:]
            states = states + (self._look_up(self.codebook_embeddings, codes) * (codes != NO_CODE)[..., None]).sum(1)
        if self.speakers is not None:
            states = states + self.speakers(speakers.clamp(min=0))[packing.sequence]
        return (decoder or self.slow)(states, packing)

    def codebook_states(self, states: Tensor, earlier: Tensor) -> Tensor:
        """states [M, D], a frame's first k codes [M, k] -> [M, k + 1, D], for the heads of codebooks 0 to k."""
        count = earlier.shape[1] + 1
        if self.fast is None or self.fast_embeddings is None:
            return states[:, None].expand(-1, count, -1)
        # A running sum: a residual codec's frame is the sum of its codes.
        steps = torch.cat([states[:, None], self._look_up(self.fast_embeddings, earlier)], 1).cumsum(1)
        packing = Packing([count] * len(states), states.device)
        return self.fast(steps.flatten(0, 1), packing).view_as(steps)

    def draw_frame(self, states: Tensor, draw: Callable[[Tensor, int], Tensor]) -> Tensor:
        """states [M, D] -> codes [M, K]. `draw` is given each codebook's logits [M, codes] and number."""
        codes = torch.zeros(len(states), 0, dtype=torch.long, device=states.device)
        for codebook, head in enumerate(self.codebook_outputs):
            logits = head(self.codebook_states(states, codes + FIRST_CODE)[:, -1])[:, FIRST_CODE:]
            codes = torch.cat([codes, draw(logits, codebook)[:, None]], 1)
        return codes

    def _look_up(self, table: nn.Embedding, codes: Tensor) -> Tensor:
        return table(codes + torch.arange(codes.shape[1], device=codes.device) * self.values)
