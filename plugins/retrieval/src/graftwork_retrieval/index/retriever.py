"""A bi-encoder opened for use: a run of `retrieval`, or a pretrained model by its name or folder."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graftwork
from graftwork import Assets, Base, Inference, Run, UserError
from graftwork_retrieval.embedding import EmbeddingTask, open_run
from graftwork_retrieval.pretrained.encoders import find_adapted, hash_files
from graftwork_retrieval.pretrained.model_names import as_base, errors_naming, is_run
from graftwork_retrieval.pretrained.recipe import ASSET, Side
from graftwork_retrieval.pretrained.recipe.reading import read_recipe
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.task import Retrieval

_MODEL_FILE = re.compile(
    r"(adapter_config|config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|bpe\.codes|chat_template\.jinja|.*\.(safetensors|model)|pytorch_model.*\.bin"
)


class Retriever:
    """A loaded bi-encoder. Either `run` or `pretrained` says where it came from. `identity` is a hash of the model."""

    def __init__(
        self, task: EmbeddingTask, runtime: Run | Inference, identity: str, pretrained: dict[str, Any] | None = None
    ) -> None:
        self.task = task
        self.identity = identity
        self.pretrained = pretrained
        self._runtime = runtime
        self.run = runtime if isinstance(runtime, Run) else None

    @classmethod
    def open(
        cls,
        name: str | os.PathLike[str],
        *,
        checkpoint: str | int = "best",
        device: str = "auto",
        precision: str = "auto",
        settings: Mapping[str, Any] | None = None,
        place: str = "",
    ) -> Retriever:
        """Open a run or a pretrained model.

        The task `settings` are for a model that declares no prefixes or pooling.
        """
        given = settings or {}
        if is_run(name):
            if given:
                raise UserError(f"task.{min(given)}: a run keeps the settings of its training. Leave it out.")
            run, task = open_run(Path(name), checkpoint, device, precision)
            return cls(task, run, run.identity)
        with errors_naming(place, name):
            base = as_base(name)
            typed = graftwork.resolve_settings("retrieval", settings={f"task.{k}": v for k, v in given.items()})["task"]
            chosen = Retrieval.Settings(**{key: typed[key] for key in given})
            with tempfile.TemporaryDirectory() as folder:
                read_recipe(base, chosen).with_settings(chosen).save(assets := Assets(Path(folder)))
                pretrained = {"name": base.name, "revision": base.revision, "recipe": assets[ASSET]}
            pretrained["settings"] = {key: str(value) for key, value in given.items()}
            return cls.of_pretrained(pretrained, device, precision)

    @classmethod
    def of_pretrained(cls, pretrained: dict[str, Any], device: str, precision: str) -> Retriever:
        """Open a pretrained model with its stored recipe, so that a later release gives the same embeddings."""
        base = Base(pretrained["name"], pretrained["revision"])
        with tempfile.TemporaryDirectory() as folder:
            task = Retrieval(Retrieval.Settings(), Assets(Path(folder)), base)
            task.assets[ASSET] = _with_paths(pretrained["recipe"], base)
            task.tokens  # noqa: B018  loaded now, while the recipe's file exists
        recipe = _with_paths(pretrained["recipe"], None)
        weights = base.revision or hash_files(model_files(Path(base.name), recipe))
        identity = hashlib.sha256(json.dumps([weights, recipe], sort_keys=True).encode()).hexdigest()
        return cls(task, Inference(device, precision), identity, pretrained | {"recipe": recipe})

    @functools.cached_property
    def model(self) -> Any:
        return self._runtime.predictor if isinstance(self._runtime, Run) else self._runtime.place(self.load_copy())

    def load_copy(self) -> Any:
        """A new copy on the CPU, with any adapter merged."""
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            return self.run.merged() if self.run else self.task.build().eval()

    def embed(self, texts: Sequence[str], side: Side, width: int | None = None, tokens: Tokens | None = None) -> Tensor:
        """Return embeddings [texts, width], on the CPU."""
        model = self.model
        with self._runtime.inferring():
            return self.task.embed(model, texts, side, width, tokens).cpu()


def model_files(folder: Path, recipe: Mapping[str, Any]) -> list[Path]:
    """The weights, configurations and vocabularies that are loaded from a model's folder, without any other files."""
    towers = recipe["towers"].values()
    folders = {part["folder"] for tower in towers for part in (tower, *tower["stages"])}
    paths = {path for subfolder in folders for path in (folder / subfolder).glob("[!.]*")}
    return sorted(path for path in paths if _MODEL_FILE.fullmatch(path.name) and path.is_file())


def _with_paths(recipe: dict[str, Any], base: Base | None) -> dict[str, Any]:
    """Copy a recipe with the current path of each adapter's local base model. Without `base`, the paths are blank."""
    recipe = copy.deepcopy(recipe)
    for tower in recipe["towers"].values():
        if tower["adapted"] and tower["adapted"]["sha256"]:
            adapted = base and find_adapted(base, tower["folder"])
            tower["adapted"]["name"] = adapted.name if adapted else ""
    return recipe
