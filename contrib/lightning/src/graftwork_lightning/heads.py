"""Finds the new head on top of a pretrained model. With only an adapter training, it would keep its random weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

_HEAD_NAME = re.compile(r"(^|[._])(heads?|classifiers?|score|qa_outputs)$|^(fc|clf|out|output|regressor)$")
_PRETRAINED_NAME = re.compile(r"(^|\.)(lm_head|embed_out)$")
_IN_A_NUMBERED_BLOCK = re.compile(r"\.\d+\.")
_MAX_MATRICES = 3
"""A layer with more weight matrices than this is assumed to be a pretrained network."""


def find(module: nn.Module, targets: Sequence[str], optimized: Collection[Tensor]) -> list[str]:
    """The layers that are named like a head, or that come last. `targets` are the user's `adapter.targets`."""
    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    def is_targeted(name: str) -> bool:
        layers = module.get_submodule(name).named_modules(prefix=name)
        return any(fnmatchcase(path, t) or fnmatchcase(path, f"*.{t}") for path, _ in layers for t in targets)

    def may_be_a_head(name: str) -> bool:
        layer = module.get_submodule(name)
        weights = list(layer.parameters())
        is_trainable = all(weight.requires_grad and weight in optimized and uses[weight] == 1 for weight in weights)
        is_small = 0 < sum(weight.ndim > 1 for weight in weights) <= _MAX_MATRICES
        is_pretrained = _PRETRAINED_NAME.search(name) or any(isinstance(part, nn.Embedding) for part in layer.modules())
        return is_trainable and is_small and not is_pretrained and not is_targeted(name)

    named: list[str] = []
    for name, layer in module.named_modules():
        if _HEAD_NAME.search(name) and not _IN_A_NUMBERED_BLOCK.search(name):
            is_collection = isinstance(layer, nn.ModuleList | nn.ModuleDict)
            named += _children(module, name) if is_collection else [name]

    # Layers after the last adapted one are new. If every layer is adapted, probably only the last one is.
    parts = _main_parts(module)
    adapted = [number for number, name in enumerate(parts) if is_targeted(name)]
    last = parts[adapted[-1] + 1 :] if adapted else []
    if not adapted and not named:
        last = parts[-1:]
    return [name for name in dict.fromkeys(named + last) if may_be_a_head(name)]


def _main_parts(module: nn.Module) -> list[str]:
    """The module's children that have weights. If there is only one, descend into it until there are several."""
    parts = _children(module, "")
    while len(parts) == 1:
        (name,) = parts
        parts = _children(module, name)
        is_flat = not any(_children(module, part) for part in parts)
        if is_flat and isinstance(module.get_submodule(name), nn.Sequential):
            return []  # one plain network, not a backbone and a head
    return parts


def _children(module: nn.Module, name: str) -> list[str]:
    children = module.get_submodule(name).named_children()
    return [f"{name}.{own}".lstrip(".") for own, child in children if next(child.parameters(), None) is not None]
