"""What the exporters share, including the texts on which each export is compared with the trained model."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from graftwork import Exporter, Run, UserError
from graftwork_hf import relative_error
from graftwork_retrieval.pretrained.recipe import Side

MODULE_PREFIX = "sentence_transformers.models."
TEXTS = [
    "Who bakes?",
    "Ana bakes bread every morning, for the Café on the square.",
    "x",
    " spaced  out \n",
    "a long text, 12 words " * 200,
]
"""These vary in length and have capitals, an accent and extra white space. The last exceeds the usual length limits."""


def require(format: str, *modules: str) -> None:
    if absent := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(
            f"--format {format}: each export is reloaded and checked, and {absent[0]} is not installed. "
            f'Run `graftwork install "retrieval[{format}]"`.'
        )


class Refusal(Exporter):
    """Takes the place of a format that this run cannot be exported in, and says why."""

    def __init__(self, message: str) -> None:
        self._message = message

    def write(self, run: Run, path: Path) -> None:
        raise UserError(self._message)

    def verify(self, run: Run, path: Path) -> float:
        raise NotImplementedError


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_module_list(path: Path, modules: dict[str, str]) -> None:
    """Write sentence-transformers' `modules.json`, given each module's folder and class name in order."""
    listed = [
        {"idx": number, "name": str(number), "path": folder, "type": MODULE_PREFIX + kind}
        for number, (folder, kind) in enumerate(modules.items())
    ]
    write_json(path / "modules.json", listed)


def trained_embeddings(run: Run, side: Side) -> Tensor:
    """Embed `TEXTS` with the trained model, with its adapter unmerged."""
    task: Any = run.task
    model = run.model
    with run.inferring():
        return task.embed(model, TEXTS, side).cpu()


def difference(run: Run, side: Side, exported: Tensor) -> float:
    return relative_error(exported, trained_embeddings(run, side))
