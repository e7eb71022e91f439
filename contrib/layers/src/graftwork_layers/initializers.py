"""Initializers by name. They are torch's, extended to the biases and linear weights that torch refuses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from graftwork import UserError, component, first_line

Initializer = str | Mapping[str, Any]
"""A name, or a name with arguments: `{"name": "constant", "val": 0.1}`."""


@torch.no_grad()
def initialize(tensor: Tensor, initializer: Initializer) -> Tensor:
    """Fill `tensor` in place, and return it."""
    arguments = {"name": initializer} if isinstance(initializer, str) else dict(initializer)
    name = str(arguments.pop("name", ""))
    fill = component("initializer", name)
    try:
        fill(tensor, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(
            f'The initializer "{name}" cannot fill a tensor of shape {list(tensor.shape)} ({first_line(error)}). '
            f'Choose another, or give its arguments as {{"name": "{name}", "ARGUMENT": VALUE}}.'
        ) from error
    return tensor


def dirac(tensor: Tensor, groups: int = 1) -> None:
    """Treats a linear weight as a convolution with a kernel size of 1."""
    init.dirac_(tensor[..., None] if tensor.ndim == 2 else tensor, groups)


def _on_matrix(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """These need a fan-in and a fan-out, so a bias counts as a matrix of one row."""
    return lambda tensor, **arguments: fill(torch.atleast_2d(tensor), **arguments)


xavier_uniform = _on_matrix(init.xavier_uniform_)
xavier_normal = _on_matrix(init.xavier_normal_)
kaiming_uniform = _on_matrix(init.kaiming_uniform_)
kaiming_normal = _on_matrix(init.kaiming_normal_)
orthogonal = _on_matrix(init.orthogonal_)
