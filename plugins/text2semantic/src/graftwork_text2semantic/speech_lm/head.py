"""A causal model's way from last hidden states to logits, apart from the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def logits(model: Any, states: Tensor) -> Tensor:
    """[N, D] -> [N, vocabulary]"""
    result: Tensor = model.get_output_embeddings()(states)
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    result = result if scale == 1 else result * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * torch.tanh(result / cap) if cap else result
