"""The model that an index was built with. Another one's vectors would give plausible and wrong results."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from graftwork import RunFolder, UserError
from graftwork_retrieval.named import is_run, naming
from graftwork_retrieval.retriever import Retriever

PathLike = str | os.PathLike[str]


def located(path: PathLike, folder: Path) -> dict[str, str]:
    return {"path": os.path.abspath(path), "relative": os.path.relpath(path, folder)}


def places(location: dict[str, Any], folder: Path) -> list[Path]:
    """Beside the index, if the two have moved together; else where it was."""
    return [Path(os.path.normpath(folder.resolve() / location["relative"])), Path(location["path"])]


def describe(retriever: Retriever, folder: Path) -> dict[str, Any]:
    """For the manifest of the index in `folder`."""
    run, pretrained = retriever.run, retriever.pretrained
    if pretrained and not pretrained["revision"]:
        pretrained = pretrained | located(pretrained["name"], folder)
    return {
        "run": run and located(run.path, folder) | {"step": run.step},
        "pretrained": pretrained,
        "model": retriever.identity,
    }


def reopen(manifest: dict[str, Any], folder: Path, given: PathLike | None, device: str, precision: str) -> Retriever:
    """`given` says where the model is now."""
    run, pretrained = manifest["run"], manifest["pretrained"]
    if pretrained and pretrained["revision"] and given in (None, pretrained["name"]):
        with naming("", pretrained["name"]):
            return Retriever.of_pretrained(pretrained, device, precision)
    tried = [Path(given)] if given else places(run or pretrained, folder)
    found = [place for place in tried if (is_run(place) if run else place.is_dir() and not is_run(place))]
    if not found and not given:
        raise UserError(
            f"{folder}: its {'run' if run else 'model'} is not at {tried[-1]}. "
            "Say where it is now: with --run to search, or as MODEL to update."
        )
    for place in found:
        with naming("", place):
            if not run:
                moved = pretrained | {"name": os.path.abspath(place), "revision": None}
                retriever = Retriever.of_pretrained(moved, device, precision)
            elif run["step"] in RunFolder(place).checkpoints():
                retriever = Retriever.open(place, checkpoint=run["step"], device=device, precision=precision)
            else:
                continue
        if retriever.identity == manifest["model"]:
            return retriever
    own = f"the checkpoint of step {run['step']} of {run['path']}" if run else pretrained["name"]
    raise UserError(
        f"{folder}: it was built with another model than {(found or tried)[0]} holds now ({own}). "
        "Name that one, or build a new index."
    )
