"""Finding the model that an index was built with. Another model would give plausible but wrong results."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any

from graftwork import RunFolder, UserError, hash_path
from graftwork_retrieval.index.locations import PathLike, located, places
from graftwork_retrieval.index.retriever import Retriever, model_files
from graftwork_retrieval.pretrained.model_names import errors_naming, is_run

log = logging.getLogger("graftwork")

_HASHED_IN_FORMAT_2 = (".json", ".safetensors", ".bin", ".txt", ".model")


def describe(retriever: Retriever, folder: Path) -> dict[str, Any]:
    """Describe the model for the manifest of the index in `folder`."""
    run = retriever.run
    pretrained = retriever.pretrained
    if pretrained and not pretrained["revision"]:
        pretrained = located(pretrained["name"], folder) | {
            key: pretrained[key] for key in ("revision", "recipe", "settings")
        }
    return {
        "run": run and located(run.path, folder) | {"step": run.step, "created": run.manifest()["created"]},
        "pretrained": pretrained,
        "model": retriever.identity,
    }


def reopen(
    manifest: dict[str, Any],
    folder: Path,
    given: PathLike | None,
    device: str,
    precision: str,
    *,
    if_pruned: str | int | None = None,
) -> Retriever:
    """Open the index's model, and check that it has not changed.

    `given` is its current path, if the user gave one. If training has deleted the index's checkpoint, the checkpoint
    `if_pruned` is opened instead.
    """
    run = manifest["run"]
    pretrained = manifest["pretrained"]
    if pretrained and pretrained["revision"] and given in (None, pretrained["name"]):
        with errors_naming("", pretrained["name"]):
            return Retriever.of_pretrained(pretrained, device, precision)
    tried = [Path(given)] if given else places(run or pretrained, folder)
    found = [place for place in tried if (is_run(place) if run else place.is_dir() and not is_run(place))]
    if not found and not given:
        kind = "run" if run else "model"
        cause = f"its {kind} is not at {tried[0]}" if tried else f"it does not record where its {kind} is"
        raise UserError(f"{folder}: {cause}. Say where it is: with --run to search, or as MODEL to update.")
    for place in found:
        with errors_naming("", place):
            if not run:
                moved = pretrained | {"name": os.path.abspath(place), "revision": None}
                retriever = Retriever.of_pretrained(moved, device, precision)
                if retriever.identity == manifest["model"] or _is_model_of_format_2(place, manifest):
                    return retriever
            elif run["step"] in RunFolder(place).checkpoints():
                retriever = Retriever.open(place, checkpoint=run["step"], device=device, precision=precision)
                if retriever.identity == manifest["model"]:
                    return retriever
            elif _has_pruned(RunFolder(place), run):
                cause = f"{place} no longer has the checkpoint of step {run['step']}, which the index was built with"
                if if_pruned is None:
                    raise UserError(f"{folder}: {cause}. Encode it again with `graftwork index --update`.")
                retriever = Retriever.open(place, checkpoint=if_pruned, device=device, precision=precision)
                assert retriever.run
                log.warning("%s. Encoding every passage again, with step %d.", cause, retriever.run.step)
                return retriever
    raise UserError(
        f"{folder}: it was built with another model than {(found or tried)[0]} holds now. "
        "Name that model, or build the index again by running `graftwork index` without --update."
    )


def _has_pruned(run: RunFolder, recorded: dict[str, Any]) -> bool:
    """Whether this is the recorded run, trained further."""
    is_same_run = recorded.get("created") in (None, run.manifest()["created"])
    return is_same_run and any(step > recorded["step"] for step in run.checkpoints())


def _is_model_of_format_2(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether `folder` holds the model of an index in format 2.

    That format hashed notes along with the model's files, so this also tries leaving out notes that were added later.
    """
    if manifest["format_version"] != 2:
        return False
    recipe = manifest["pretrained"]["recipe"]
    digests = {
        path: bytes.fromhex(hash_path(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and path.suffix in _HASHED_IN_FORMAT_2
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    notes = sorted(digests.keys() - set(model_files(folder, recipe)), key=lambda path: -path.stat().st_mtime)
    newest = (notes[:count] for count in range(len(notes) + 1))
    for added in itertools.chain(newest, ([note] for note in notes)):
        left_out = set(added)
        files = hashlib.sha256(b"".join(digest for path, digest in digests.items() if path not in left_out))
        content = json.dumps([files.hexdigest(), recipe], sort_keys=True)
        if hashlib.sha256(content.encode()).hexdigest() == manifest["model"]:
            return True
    return False
