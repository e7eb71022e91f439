"""Encoding queries with a static model, to search an index that its teacher built."""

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
"""The least similarity between the index's embeddings and the teacher's. It allows for an index built in int8."""


class Student:
    def __init__(self, retriever: Retriever, task: Static) -> None:
        self._retriever = retriever
        self._task = task

    def embed(self, texts: Sequence[str], side: str, width: int) -> Tensor:
        """Like `Retriever.embed`, but only for queries."""
        return self._task.to_teacher_space(self._retriever.embed(texts, "query"), width)


def open_student(run: PathLike, generation: Generation, device: str) -> Student | None:
    """Open `run` as a student. Return `None` if it is not a static run, or if it is the index's own model."""
    if not is_run(run) or RunFolder(run).manifest()["settings"]["task"]["name"] != "static":
        return None
    retriever = Retriever.open(run, device=device)
    if retriever.identity == generation.manifest["model"]:
        return None
    task = retriever.task
    stored = torch.from_numpy(generation.embeddings[:_PROBED].copy())
    assert isinstance(task, Static)
    found = task.teacher.embed([each["text"] for each in generation.documents(range(len(stored)))], "document")
    width = stored.shape[1]
    if found.shape[1] < width or F.cosine_similarity(found[:, :width].cpu(), stored).median() < _LEAST_COSINE:
        raise UserError(
            f"--run {run}: it was distilled from another model than that of {generation.folder}. "
            "Train it with that model as --base."
        )
    return Student(retriever, task)
