"""Next-token prediction over packed sequences. B sequences, N tokens, M labels, D width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork import Packing, UserError, pack
from graftwork_hf.losses import cross_entropy, label_log_probabilities
from graftwork_hf.packed import Packed


@dataclass
class TokenBatch:
    """Packed sequences and their labels, for a model that `CausalLMTask.build` has made."""

    ids: Tensor
    """[N]: each sequence without its last token."""
    packing: Packing
    rows: Tensor
    """[M]: the positions in `ids` whose next token is a label."""
    labels: Tensor
    """[M]: those next tokens."""
    label_packing: Packing
    """Which of the M labels belong to each sequence."""

    @classmethod
    def pack(cls, sequences: Sequence[np.ndarray], learned: Sequence[np.ndarray] | None = None) -> TokenBatch:
        """Pack token sequences. `learned` flags the tokens that count in the loss; by default all but the first do."""
        if learned is None:
            learned = [np.ones(len(sequence), bool) for sequence in sequences]
        for sequence, flags in zip(sequences, learned, strict=True):
            if len(sequence) < 2 or len(flags) != len(sequence):
                raise UserError(
                    f"TokenBatch.pack: a sequence has {len(sequence)} tokens and {len(flags)} flags. "
                    "Give each at least two tokens, and one flag for each token."
                )
        ids, packing = pack([np.asarray(sequence[:-1], np.int64) for sequence in sequences])
        rows = np.concatenate([flags[1:] for flags in learned]).nonzero()[0]
        labels = np.concatenate([sequence[1:] for sequence in sequences]).astype(np.int64)[rows]
        counts = [int(np.count_nonzero(flags[1:])) for flags in learned]
        return cls(ids, packing, torch.from_numpy(rows), torch.from_numpy(labels), Packing(counts))

    def loss(self, model: Any) -> Tensor:
        """The cross-entropy, summed over the labels."""
        head = _Head(model)
        logits_of = head if head.scale != 1 or head.cap else head.linear
        fused = getattr(model, "fused_cross_entropy", None)
        total, _ = cross_entropy(logits_of, self._states(model), self.labels, fused=fused)
        return total

    def log_likelihoods(self, model: Any) -> Tensor:
        """Return the log-probability of each sequence's labels, [B]. The head runs once more than for `loss`."""
        return self.label_packing.sum(label_log_probabilities(_Head(model), self._states(model), self.labels))

    def _states(self, model: Any) -> Tensor:
        return model.packed(self.ids, self.packing)[self.rows]


class _Head(nn.Module):
    """Turns a causal model's last hidden states into logits, without running the rest of the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config.get_text_config()
        self.linear, self.out_features = model.get_output_embeddings(), config.vocab_size
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def forward(self, states: Tensor) -> Tensor:
        """[M, D] -> [M, vocabulary]"""
        logits: Tensor = self.linear(states)
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        return logits


@torch.no_grad()
def attach_packed(model: Any) -> None:
    """Give a model in eval mode its `packed` backbone, and check that this and `_Head` give the model's logits."""
    model.packed = Packed(model.base_model)
    if model.device.type == "meta":  # the model is only being built to measure its size
        return
    head = _Head(model)
    ids = torch.tensor([11, 14, 17], device=model.device) % head.out_features
    expected = model(input_ids=ids[None], use_cache=False).logits[0, :2]
    ours = head(model.packed(*pack([ids[:2]])))
    if not (ours - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UserError(
            f"--base: this {model.config.model_type} model looks ahead, or has more than a linear head. "
            "Give a causal language model such as Llama, Qwen, Gemma or GPT-2."
        )
