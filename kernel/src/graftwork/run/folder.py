"""A run on disk. Imports no torch, so tools can read runs quickly and while they train."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # three times as fast as json on a million lines

from graftwork.errors import UserError
from graftwork.run import files, migrations
from graftwork.run.outputs import OutputFolder, is_empty
from graftwork.unpackaged import plugin_options

FORMAT_VERSION = 2
GROUPS = "groups.safetensors"
"""Hashes of the groups of examples that trained and validated, so that `evaluate` can tell them from new ones."""
INHERITED = ".inherited"
"""Holds the base model's assets until `fit` has created the run's own."""
INPUTS = "inputs.json"
"""What was read, so that `resume` need not read unchanged files again."""
CODE = "code.json"
"""Hashes of the task's code, so that `resume` can say when it has changed."""
SKIPPED = "skipped.txt"


class RunFolder:
    """Reads a run's files as they are now; loads no model and no plugin."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def manifest(self) -> dict[str, Any]:
        """run.json. A folder that is not a run, or a run of a newer format, raises `UserError`."""
        file = self.path / "run.json"
        try:
            manifest: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
            version = manifest["format_version"]
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{file}: the run has format version {version}, and this graftwork reads up to "
                    f"{FORMAT_VERSION}. Upgrade graftwork."
                )
            if not {"status", "base", "data"} <= manifest.keys() or "name" not in manifest["settings"]["task"]:
                raise KeyError("settings")
            return migrations.current_manifest(manifest)
        except (FileNotFoundError, NotADirectoryError):
            cause = "it holds no run.json" if self.path.exists() else "there is no such folder"
            raise UserError(f"{self.path}: not a run; {cause}. Name the --out of `graftwork train`.") from None
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{file}: this is damaged, or is not a run's manifest. Restore it from a copy.") from error

    def metrics(self) -> Iterator[dict[str, Any]]:
        """The complete lines of metrics.jsonl."""
        file = self.path / "metrics.jsonl"
        if file.exists():
            with file.open("rb") as lines:
                for number, line in enumerate(lines, start=1):
                    try:
                        if line.endswith(b"\n"):
                            if not isinstance(row := from_json(line), dict) or "step" not in row:
                                raise ValueError("not a logged step")
                            yield row
                    except ValueError as error:
                        raise UserError(f"{file}:{number}: this line is damaged. Remove it.") from error

    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        found = (path for path in (self.path / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return dict(sorted((int(path.name[5:]), path) for path in found))

    def best(self) -> tuple[int, float] | None:
        """The best evaluation's step and value, once there is one. The manifest's `monitor` names the metric."""
        for checkpoint in reversed(self.checkpoints().values()):
            if state := read_state(checkpoint):
                if state["best_at_pause"] is not None:
                    return state["step"], state["best_at_pause"]
                # The base model counts as the best only once trained weights have been evaluated too.
                was_compared = state["evaluations_since_best"] or state["evaluated_at_pause"]
                if state["best_step"] == 0 < state["step"] and not was_compared:
                    return None
                return None if state["best_step"] is None else (state["best_step"], state["best_value"])
        return None

    def discard(self) -> None:
        """Delete a run that has no checkpoint. Files in its folder that training did not write stay."""
        if self.checkpoints():
            raise UserError("this run has checkpoints, so it is not deleted.", place=str(self.path))
        for name in ("run.json", "metrics.jsonl", "assets", INHERITED, INPUTS, CODE, GROUPS, SKIPPED, ".cache"):
            if os.path.exists(self.path / name):
                with suppress(UserError):
                    files.remove(self.path / name)


def read_state(checkpoint: Path) -> dict[str, Any] | None:
    """state.json, if it matches its own checksum."""
    try:
        state: dict[str, Any] = json.loads((checkpoint / "state.json").read_text(encoding="utf-8"))
        return migrations.current_state(state) if state.pop("checksum") == files.hash_json(state) else None
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return None


def update_manifest(run: Path, **changes: Any) -> None:
    files.write_json(run / "run.json", RunFolder(run).manifest() | {"format_version": FORMAT_VERSION} | changes)


def resume_command(run: Path) -> str:
    with suppress(UserError):
        manifest = RunFolder(run).manifest()
        if manifest["settings"]["task"]["name"].startswith("_"):  # a plugin's own function trains it
            return "the Python call that started it"
        data = manifest["data"]
        if again := [f"{name}=…" for name, key in (("data", "path"), ("val", "val")) if data.get(key) == f"<{name}>"]:
            return f"graftwork.resume({str(run)!r}, {', '.join(again)})"
    return f"graftwork resume {shlex.quote(str(run))}{plugin_options()}"


def refuse_occupied(out: Path) -> None:
    """Refuse a folder that is not empty, ignoring leftovers of a `train` that was killed before it wrote run.json."""
    if os.path.isfile(out):
        raise UserError(f"--out {out}: this is a file. Name a new folder.")
    if not is_empty(out, ignoring=[INHERITED, ".lock"]):
        fix = f", or continue that run with `{resume_command(out)}`" if os.path.exists(out / "run.json") else ""
        raise UserError(f"--out {out}: the folder is not empty. Name a new one{fix}.")


def hold(run: Path) -> OutputFolder:
    """In a `with` block, be the one process that trains `run`. The system frees the lock if this process dies."""
    return OutputFolder(run, "train", shared=True)
