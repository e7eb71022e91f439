"""`--base`: where the weights start, recorded so that a change is noticed."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from graftwork.engine.assemble import BASE_WEIGHTS
from graftwork.errors import UserError
from graftwork.run.assets import Assets
from graftwork.run.files import hash_path, writing
from graftwork.run.folder import RunFolder
from graftwork.task import Base, Task

BaseRecord = dict[str, Any]
"""`given` as typed; and the pretrained model beneath, if any: `name`, with a hub `revision` or a folder's `sha256`."""


def resolve_base(given: str, task_name: str, task: type[Task], assets: Assets) -> tuple[BaseRecord, dict[str, Any]]:
    """Copy what the base holds into `assets`. Returns its record, and the task settings that it fixes."""
    path = Path(given)
    if os.path.exists(path / "run.json"):
        return _from_run(path, task_name, task, assets)
    imported = task.import_base(path, assets) if os.path.exists(path) else None
    if imported is None:
        return {"given": given, **_pin(given, task)}, {}
    with writing(assets.folder):
        assets.save_tensors(BASE_WEIGHTS, dict(imported.weights))
    settings = task.Settings.model_validate(dict(imported.settings)).model_dump(
        mode="json", include=set(imported.settings)
    )
    return {"given": given, **(_pin(imported.base, task) if imported.base else {})}, settings


def pretrained(record: BaseRecord | None) -> Base | None:
    return Base(record["name"], record.get("revision")) if record and "name" in record else None


def require_unchanged(record: BaseRecord | None) -> None:
    if record and "sha256" in record:
        folder = Path(record["name"])
        if not folder.is_dir() or hash_path(folder) != record["sha256"]:
            raise UserError(
                f"{folder}: the run's base {'has changed' if folder.is_dir() else 'is gone'}, "
                "and its checkpoints hold only what trained on top. Put the original folder back there."
            )


def _pin(name: str, task: type[Task]) -> BaseRecord:
    if os.path.isdir(name):
        return {"name": os.path.abspath(name), "sha256": hash_path(Path(name))}
    if os.path.exists(name):
        raise UserError(f"--base {name}: this task cannot start from that file. Give a model's folder, or a run.")
    return {"name": name, "revision": task.pin_base(name)}


def _from_run(path: Path, task_name: str, task: type[Task], assets: Assets) -> tuple[BaseRecord, dict[str, Any]]:
    from graftwork.trained import Run

    manifest = RunFolder(path).manifest()
    settings = manifest["settings"]["task"]
    if settings["name"] != task_name:
        raise UserError(f'--base {path}: that is a run of "{settings["name"]}". Give one of "{task_name}".')
    run = Run(path, device="cpu")
    weights = run.merged().state_dict()
    with writing(assets.folder):
        shutil.copytree(path / "assets", assets.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        assets.folder.chmod(0o755)  # the run may be read-only
        assets.save_tensors(BASE_WEIGHTS, weights)
    fixed = [
        name for name, field in task.Settings.model_fields.items() if field.json_schema_extra == {"architecture": True}
    ]
    record = (manifest["base"] or {}) | {"given": str(path), "step": run.step}
    return record, run.task.settings.model_dump(mode="json", include=set(fixed))
