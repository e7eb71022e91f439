"""Checkpoints: safetensors and JSON, written beside their place, checked by checksum, pruned last."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from graftwork.errors import UserError
from graftwork.run import files
from graftwork.run.folder import FORMAT_VERSION, RunFolder, read_state

log = logging.getLogger("graftwork")


def write(run: Path, state: Mapping[str, Any], tensors: Mapping[str, dict[str, Tensor]]) -> Path:
    """`tensors` holds the content of each NAME.safetensors."""
    path = run / "checkpoints" / f"step-{state['step']:08}"
    with files.atomic(path) as partial:
        partial.mkdir()
        for name, content in tensors.items():
            safetensors.torch.save_file(content, partial / f"{name}.safetensors")
        sums = {file.name: files.hash_path(file) for file in sorted(partial.iterdir())}
        stored = {"format_version": FORMAT_VERSION, **state, "files": sums}
        stored["checksum"] = files.hash_json(stored)
        (partial / "state.json").write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
        for file in partial.glob("*.safetensors"):  # safetensors makes its files private, whatever the umask
            file.chmod((partial / "state.json").stat().st_mode)
    return path


def read(checkpoint: Path, name: str) -> dict[str, Tensor]:
    """The content of NAME.safetensors; empty if the checkpoint has none."""
    file = checkpoint / f"{name}.safetensors"
    return safetensors.torch.load_file(file) if file.exists() else {}


def damage(checkpoint: Path, *, weights_only: bool = False) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    state = read_state(checkpoint)
    if state is None:
        return "state.json is missing or fails its checksum"
    for name, expected in state["files"].items():
        if weights_only and name == "optimizer.safetensors":
            continue
        if not (checkpoint / name).is_file() or files.hash_path(checkpoint / name) != expected:
            return f"{name} is missing or fails its checksum"
    return None


def latest_whole(run: Path) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to resume from, and the damaged ones after it."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(RunFolder(run).checkpoints().values()):
        if (cause := damage(checkpoint)) is None:
            return checkpoint, damaged
        damaged[checkpoint] = cause
    return None, damaged


def set_aside(damaged: Mapping[Path, str], whole: Path | None) -> None:
    """Rename, never delete: their weights may still be worth rescuing by hand."""
    for checkpoint, cause in damaged.items():
        aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
        if aside.exists():
            files.remove(aside)
        with files.writing(checkpoint):
            checkpoint.rename(aside)
        log.warning("%s is damaged: %s. Falling back to %s.", checkpoint, cause, whole.name if whole else "the start")


def prune(run: Path, keep: int) -> None:
    """Keep the latest, and what each of those calls best: resume may fall back to any of them."""
    checkpoints = RunFolder(run).checkpoints()
    recent = list(checkpoints)[-keep:]
    kept = {*recent, *((read_state(checkpoints[step]) or {}).get("best_step") for step in recent)}
    for step in checkpoints.keys() - kept:
        files.remove(checkpoints[step])


def choose(run: Path, which: str | int) -> Path:
    """`best` (the last, where nothing was evaluated), `last`, or a step."""
    folder = RunFolder(run)
    checkpoints = folder.checkpoints()
    if not checkpoints:
        raise UserError(f"{run}: the run has no checkpoint yet. Wait for one, or continue it with `graftwork resume`.")
    if which in ("best", "last"):
        best = folder.best() if which == "best" else None
        step = best[0] if best else max(checkpoints)
    else:
        digits = str(which).removeprefix("step-")
        step = int(digits) if digits.isdecimal() else -1
    if step not in checkpoints:
        raise UserError(
            f"--checkpoint {which}: {run} has no such checkpoint. "
            f"Choose best, last, or a step: {', '.join(map(str, checkpoints))}."
        )
    return checkpoints[step]


def require_whole(checkpoint: Path) -> None:
    if cause := damage(checkpoint, weights_only=True):
        raise UserError(
            f"{checkpoint} is damaged: {cause}. Restore it from a copy, or choose another with --checkpoint."
        )
