"""A bi-encoder opened for use: a run of `retrieval`, or a pretrained model by its name or folder."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graftwork
from graftwork import Assets, Base, Inference, Run, UserError
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.named import as_base, is_run, naming
from graftwork_retrieval.recipe import ASSET, Side
from graftwork_retrieval.recipe.reading import read_recipe
from graftwork_retrieval.task import Retrieval, open_run
from graftwork_retrieval.tokens import Tokens

_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")


class Retriever:
    """One of `run` and `pretrained` says where it came from. `identity` is equal for equal models."""

    def __init__(
        self, task: Retrieval, runtime: Run | Inference, identity: str, pretrained: dict[str, Any] | None = None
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
        """With the recipe that was read when it was first opened, so that a later release gives the same vectors."""
        base = Base(pretrained["name"], pretrained["revision"])
        with tempfile.TemporaryDirectory() as folder:
            task = Retrieval(Retrieval.Settings(), Assets(Path(folder)), base)
            task.assets[ASSET] = pretrained["recipe"]
            task.tokens  # noqa: B018  while the recipe is there
        content = json.dumps([base.revision or _hash_folder(Path(base.name)), pretrained["recipe"]], sort_keys=True)
        return cls(task, Inference(device, precision), hashlib.sha256(content.encode()).hexdigest(), pretrained)

    @functools.cached_property
    def model(self) -> Any:
        return self._runtime.predictor if isinstance(self._runtime, Run) else self._runtime.place(self.plain())

    def plain(self) -> BiEncoder:
        """A new copy on the CPU, with any adapter merged."""
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            model = self.run.merged() if self.run else self.task.build().eval()
        assert isinstance(model, BiEncoder)
        return model

    def inferring(self) -> AbstractContextManager[Any]:
        return self._runtime.inferring()

    def embed(self, texts: Sequence[str], side: Side, width: int | None = None, tokens: Tokens | None = None) -> Tensor:
        """[texts, width], on the CPU"""
        model = self.model
        with self.inferring():
            return self.task.embed(model, texts, side, width, tokens).cpu()


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.suffix in _MODEL_FILES and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
