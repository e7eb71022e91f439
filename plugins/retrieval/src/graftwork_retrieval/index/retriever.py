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
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graftwork
from graftwork import Assets, Base, Inference, Run, UserError
from graftwork_retrieval.embedding import EmbeddingTask, open_run
from graftwork_retrieval.pretrained.encoders import find_adapted, hash_files
from graftwork_retrieval.pretrained.model_names import as_base, is_run, naming
from graftwork_retrieval.pretrained.recipe import ASSET, Side
from graftwork_retrieval.pretrained.recipe.reading import read_recipe
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.task import Retrieval

_MODEL_FILE = re.compile(
    r"(adapter_config|config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|bpe\.codes|chat_template\.jinja|.*\.(safetensors|model)|pytorch_model.*\.bin"
)


class Retriever:
    """One of `run` and `pretrained` says where it came from. `identity` is equal for equal models."""

    def __init__(
        self, task: EmbeddingTask, runtime: Run | Inference, identity: str, pretrained: dict[str, Any] | None = None
    ) -> None:
        self.task, self.identity, self.pretrained, self._runtime = task, identity, pretrained, runtime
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
        """`settings` are the task's, for a pretrained model that does not state its prefixes or pooling."""
        given = settings or {}
        if is_run(name):
            if given:
                raise UserError(f"task.{min(given)}: a run keeps the settings of its training. Leave it out.")
            run, task = open_run(Path(name), checkpoint, device, precision)
            return cls(task, run, run.identity)
        with naming(place, name):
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
        """With the recipe that was read when it was first opened, so that a later release gives the same embeddings."""
        base = Base(pretrained["name"], pretrained["revision"])
        with tempfile.TemporaryDirectory() as folder:
            task = Retrieval(Retrieval.Settings(), Assets(Path(folder)), base)
            task.assets[ASSET] = _with_paths(pretrained["recipe"], base)
            task.tokens  # noqa: B018  while the recipe is there
        recipe = _with_paths(pretrained["recipe"], None)
        weights = base.revision or hash_files(model_files(Path(base.name), recipe))
        identity = hashlib.sha256(json.dumps([weights, recipe], sort_keys=True).encode()).hexdigest()
        return cls(task, Inference(device, precision), identity, pretrained | {"recipe": recipe})

    @functools.cached_property
    def model(self) -> Any:
        return self._runtime.predictor if isinstance(self._runtime, Run) else self._runtime.place(self.plain())

    def plain(self) -> Any:
        """A new copy on the CPU, with any adapter merged."""
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            model = self.run.merged() if self.run else self.task.build().eval()
        return model

    def inferring(self) -> AbstractContextManager[Any]:
        return self._runtime.inferring()

    def embed(self, texts: Sequence[str], side: Side, width: int | None = None, tokens: Tokens | None = None) -> Tensor:
        """[texts, width], on the CPU"""
        model = self.model
        with self.inferring():
            return self.task.embed(model, texts, side, width, tokens).cpu()


def model_files(folder: Path, recipe: Mapping[str, Any]) -> list[Path]:
    """The weights, configurations and vocabularies that are loaded from a model's folder, and none of its notes."""
    towers = recipe["towers"].values()
    homes = {part["folder"] for tower in towers for part in (tower, *tower["stages"])}
    paths = {path for home in homes for path in (folder / home).glob("[!.]*")}
    return sorted(path for path in paths if _MODEL_FILE.fullmatch(path.name) and path.is_file())


def _with_paths(recipe: dict[str, Any], base: Base | None) -> dict[str, Any]:
    """A copy with the path of any local model beneath an adapter, as `base` names it now. Without `base`, blank."""
    recipe = copy.deepcopy(recipe)
    for tower in recipe["towers"].values():
        if tower["adapted"] and tower["adapted"]["sha256"]:
            beneath = base and find_adapted(base, tower["folder"])
            tower["adapted"]["name"] = beneath.name if beneath else ""
    return recipe
