"""Exports, and the texts on which each is compared with the trained model."""

from __future__ import annotations

import importlib.util
from typing import Any

from torch import Tensor

from graftwork import Run, UserError
from graftwork_hf import relative_error
from graftwork_retrieval.pretrained.recipe import Side

TEXTS = [
    "Who bakes?",
    "Ana bakes bread every morning, for the Café on the square.",
    "x",
    " spaced  out \n",
    "a long text, 12 words " * 200,
]
"""Of uneven length, with capitals, an accent and white space, and one beyond the usual length limits."""


def require(format: str, *modules: str) -> None:
    if absent := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(
            f"--format {format}: each export is reloaded and checked, and {absent[0]} is not installed. "
            f'Run `graftwork install "retrieval[{format}]"`.'
        )


def trained_embeddings(run: Run, side: Side) -> Tensor:
    """Of `TEXTS`, by the trained, unmerged model."""
    task: Any = run.task
    model = run.model
    with run.inferring():
        embeddings: Tensor = task.embed(model, TEXTS, side)
    return embeddings.cpu()


def difference(run: Run, side: Side, exported: Tensor) -> float:
    return relative_error(exported, trained_embeddings(run, side))
