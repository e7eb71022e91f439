"""Recording the base model, so that a later change to it is noticed."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Any

from graftwork.contracts.task import Task
from graftwork.errors import UserError
from graftwork.run import migrations
from graftwork.run.files import hash_json, hash_path, visible_files

log = logging.getLogger("graftwork")

BaseRecord = dict[str, Any]
"""`given` is `--base` as it was typed. If there is a pretrained model, `name` is its hub name or folder. A hub model
also has a `revision`, and a folder has the hashes of its `files` and one `sha256` over those."""

_NOTES = re.compile(r"(?i)(^|/)(readme|licen[cs]e|notes?|notice)[^/]*$|\.(md|rst|pdf|png|jpe?g|svg|gif|log|ipynb)$")


def pin(name: str, task: type[Task]) -> BaseRecord:
    if os.path.isdir(name):
        files = {file: hash_path(Path(name, file)) for file in visible_files(Path(name)) if not _NOTES.search(file)}
        return {"name": os.path.abspath(name), "sha256": hash_json(files), "files": files}
    if os.path.exists(name):
        raise UserError(f"--base {name}: this task cannot start from that file. Give a model's folder, or a run.")
    return {"name": name, "revision": task.pin_base(name)}


def moved(record: BaseRecord | None, folder: Path | None) -> BaseRecord | None:
    if folder is None:
        return record
    if not record or "sha256" not in record:
        raise UserError(f"--base {folder}: this run does not depend on a model folder. Leave it out.")
    return record | {"name": os.path.abspath(folder)}


def require_unchanged(record: BaseRecord | None, created: str) -> None:
    """`created` is the run's date."""
    if not record or "sha256" not in record:
        return
    folder, why = Path(record["name"]), "its checkpoints hold only the trained weights"
    if not folder.is_dir():
        raise UserError(f"{folder}: the run's base model is missing, and {why}. Say where it is now with --base.")
    present = visible_files(folder)
    if "files" in record:
        is_same = all(name in present and hash_path(folder / name) == held for name, held in record["files"].items())
        if is_same and (added := [n for n in present if n not in record["files"] and n.endswith(".json")]):
            log.warning(
                "%s is new in the base model's folder. If it configures the model, remove it.", folder / added[0]
            )
    else:
        hashes = {name: hash_path(folder / name) for name in present}
        is_same = migrations.is_base_of_format_1(folder, hashes, record["sha256"], created, _NOTES.search)
    if not is_same:
        raise UserError(
            f"{folder}: the run's base model has changed, and {why}. Name a copy of the original with --base."
        )
