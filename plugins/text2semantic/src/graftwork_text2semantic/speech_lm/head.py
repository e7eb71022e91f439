"""A causal model's way from last hidden states to logits, apart from the model."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize


def logits(model: Any, states: Tensor) -> Tensor:
    """[N, D] -> [N, vocabulary]"""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if _has_new_rows(head):
        # Joining the old rows and the new would copy both, and spend a third of the head's time on a
        # gradient for the frozen ones.
        chain = head.parametrizations.weight
        new = next(chain[0].parameters())
        result = torch.cat([F.linear(states, chain.original[: -len(new)]), F.linear(states, new)], 1)
        result = result if head.bias is None else result + head.bias
    else:
        result = head(states)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    result = result if scale == 1 else result * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(result / cap) if cap else result


def _has_new_rows(head: Any) -> bool:
    """Whether this is a plain layer whose last rows alone train, as under an adapter."""
    if not parametrize.is_parametrized(head, "weight") or type(head).forward is not nn.Linear.forward:
        return False
    chain = head.parametrizations.weight
    return len(chain) == 1 and type(chain[0]).__name__ == "FreshRows"
