"""Building blocks for models. Each name is imported on first use, so that finding this plugin loads no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graftwork_layers.activations import activation
    from graftwork_layers.dense import Dense
    from graftwork_layers.features import feature_lengths, periodic, sequence_mask, token_lengths
    from graftwork_layers.freezing import Frozen, freeze
    from graftwork_layers.initializers import initialize
    from graftwork_layers.layer import Layer, collect_losses, output_shape
    from graftwork_layers.penalties import penalty

_HOMES = {
    "Dense": "dense",
    "Frozen": "freezing",
    "Layer": "layer",
    "activation": "activations",
    "collect_losses": "layer",
    "feature_lengths": "features",
    "freeze": "freezing",
    "initialize": "initializers",
    "output_shape": "layer",
    "penalty": "penalties",
    "periodic": "features",
    "sequence_mask": "features",
    "token_lengths": "features",
}

__all__ = [
    "Dense",
    "Frozen",
    "Layer",
    "activation",
    "collect_losses",
    "feature_lengths",
    "freeze",
    "initialize",
    "output_shape",
    "penalty",
    "periodic",
    "sequence_mask",
    "token_lengths",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
