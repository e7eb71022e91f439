"""A static model that encodes the queries for an index of its teacher's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import RunFolder, UserError
from graftwork_retrieval.index.locations import PathLike
from graftwork_retrieval.index.retriever import Retriever
from graftwork_retrieval.index.stored import Generation
from graftwork_retrieval.pretrained.model_names import is_run
from graftwork_retrieval.static.task import Static

_PROBED = 8
_LEAST_COSINE = 0.98
"""Between an index's embeddings and the teacher's own. It allows for an index that was built in int8."""


class Student:
    def __init__(self, retriever: Retriever, task: Static) -> None:
        self._retriever, self._task = retriever, task

    def embed(self, texts: Sequence[str], side: str, width: int) -> Tensor:
        """As `Retriever.embed`, for queries."""
        return self._task.as_the_teachers(self._retriever.embed(texts, "query"), width)


def of_the_teacher(run: PathLike, generation: Generation, device: str) -> Student | None:
    """`None` unless `run` is a static one, and not the index's own model."""
    if not is_run(run) or RunFolder(run).manifest()["settings"]["task"]["name"] != "static":
        return None
    retriever = Retriever.open(run, device=device)
    if retriever.identity == generation.manifest["model"]:
        return None
    task, stored = retriever.task, torch.from_numpy(generation.vectors[:_PROBED].copy())
    assert isinstance(task, Static)
    found = task.teacher.embed([each["text"] for each in generation.documents(range(len(stored)))], "document")
    width = stored.shape[1]
    if found.shape[1] < width or F.cosine_similarity(found[:, :width].cpu(), stored).median() < _LEAST_COSINE:
        raise UserError(
            f"--run {run}: it was distilled from another model than that of {generation.folder}. "
            "Train it with that model as --base."
        )
    return Student(retriever, task)
