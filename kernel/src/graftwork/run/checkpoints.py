"""Writing, verifying and pruning checkpoints, which hold safetensors and JSON."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from graftwork.errors import UserError
from graftwork.run import files, tensor_file
from graftwork.run.folder import FORMAT_VERSION, RunFolder, read_state
from graftwork.run.outputs import is_empty
from graftwork.run.tensor_file import TensorFile

log = logging.getLogger("graftwork")


def write(
    run: Path,
    state: Mapping[str, Any],
    tensors: Mapping[str, Mapping[str, Tensor]],
    whole: Callable[[str, Tensor], Tensor],
) -> Path:
    """`tensors` holds the content of each NAME.safetensors, and `whole` gives the values of one."""
    path = run / "checkpoints" / f"step-{state['step']:08}"
    with files.atomic(path) as partial:
        partial.mkdir()
        paths = {name: partial / f"{name}.safetensors" for name in tensors}
        sums = {paths[name].name: tensor_file.write(paths[name], content, whole) for name, content in tensors.items()}
        stored = {"format_version": FORMAT_VERSION, **state, "files": sums}
        stored["checksum"] = files.hash_json(stored)
        (partial / "state.json").write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
    return path


class Checkpoint:
    """A checkpoint's state, and those of its files that are `wanted`: by default all."""

    def __init__(self, path: Path, wanted: Collection[str] | None = None) -> None:
        self.path, self.step, self.state = path, int(path.name.removeprefix("step-")), read_state(path) or {}
        self.sums: dict[str, str] = {
            name: checksum
            for file, checksum in self.state.get("files", {}).items()
            if (name := file.removesuffix(".safetensors")) in (wanted or [name])
        }
        self.files: dict[str, TensorFile] = {}
        for name in self.sums:
            with suppress(OSError, SafetensorError):  # reported by `damage`
                self.files[name] = TensorFile(path / f"{name}.safetensors")

    def damage(self) -> str | None:
        if not self.state:
            return "state.json is missing or fails its checksum"
        for name, expected in self.sums.items():
            if name not in self.files or self.files[name].sha256 != expected:
                return f"{name}.safetensors is missing or fails its checksum"
        return None


def latest_intact(run: Path) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to resume from, and the damaged ones after it."""
    damaged: dict[Path, str] = {}
    for path in reversed(RunFolder(run).checkpoints().values()):
        if (cause := (checkpoint := Checkpoint(path)).damage()) is None:
            return checkpoint, damaged
        damaged[path] = cause
    return None, damaged


def set_aside(damaged: Mapping[Path, str], intact: Checkpoint | None) -> None:
    """Rename, never delete: their weights may still be worth rescuing by hand."""
    for checkpoint, cause in damaged.items():
        aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
        while aside.exists():
            aside = aside.with_name(f"{aside.name}-again")
        with files.writing(checkpoint):
            files.rename(checkpoint, aside)
        log.warning(
            "%s is damaged: %s. Falling back to %s.", checkpoint, cause, intact.path.name if intact else "the start"
        )


def prune(run: Path, keep: int) -> None:
    """Keep the latest checkpoints, and the best one according to each of them, since resuming may use any of them."""
    checkpoints = RunFolder(run).checkpoints()
    recent = list(checkpoints)[-keep:]
    kept = {*recent, *((read_state(checkpoints[step]) or {}).get("best_step") for step in recent)}
    for step in checkpoints.keys() - kept:
        with suppress(UserError, OSError):  # Windows keeps what a reader has open; the next save tries again
            if not _holds_other_files(checkpoints[step]):
                files.remove(checkpoints[step])


def _holds_other_files(checkpoint: Path) -> bool:
    """The user's notes or exports, which are not ours to delete."""
    own = ["state.json", *(f"{name}.safetensors" for name in ("model", "optimizer", "average", "shared"))]
    return not is_empty(checkpoint, ignoring=own)


def choose(run: Path, which: str | int) -> Checkpoint:
    """The weights of `best` (the last, where nothing was evaluated), `last`, or a step."""
    folder = RunFolder(run)
    checkpoints = folder.checkpoints()
    if not checkpoints:
        raise UserError(f"{run}: the run has no checkpoint yet. Wait for one, or continue it with `graftwork resume`.")
    if which in ("best", "last"):
        best = folder.best() if which == "best" else None
        checkpoints = folder.checkpoints()  # it may have been saved just now
        step = best[0] if best else max(checkpoints)
    else:
        digits = str(which).removeprefix("step-")
        step = int(digits) if digits.isdecimal() else -1
    if step not in checkpoints:
        raise UserError(
            f"--checkpoint {which}: {run} has no such checkpoint. "
            f"Choose best, last, or a step: {', '.join(map(str, checkpoints))}."
        )
    opened = Checkpoint(checkpoints[step], ("model", "average"))
    return opened if opened.path.exists() else choose(run, which)  # training pruned it in this moment
