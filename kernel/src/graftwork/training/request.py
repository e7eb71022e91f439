"""The arguments of `train` and `check`, and how they become a `Job`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.contracts.device import Device
from graftwork.contracts.strategy import Strategy
from graftwork.contracts.task import Task
from graftwork.data.in_memory import Data, Several, each
from graftwork.errors import UserError, counted
from graftwork.model.assembly import BASE_WEIGHTS
from graftwork.model.base import BaseRecord, pin
from graftwork.model.job import Job, make_storage
from graftwork.model.stored import StoredModel
from graftwork.prepared.reading import Reading, require_path
from graftwork.registry import component, get_registry
from graftwork.run.assets import Assets
from graftwork.run.files import writing
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import Config, compose
from graftwork.settings.layers import Layer
from graftwork.settings.schema import TrainSettings, marked


@dataclass(frozen=True)
class Request:
    task: str
    data: Data | Several
    val: Data | None
    base: str | None
    preset: str | None
    layers: list[Layer]
    skip_bad: bool

    def config(self, inherited: Mapping[str, Any] | None = None, for_data: Mapping[str, Any] | None = None) -> Config:
        config = compose(self.task, self.preset, self.layers, inherited, for_data)
        if (weights := len(config.train.data_weights)) not in (0, len(each(self.data))):
            cause = (
                f"{counted(weights, 'weight')} for {len(each(self.data))} --data. Give one for each, in their order."
            )
            raise UserError(cause, place="train.data_weights")
        return config

    def require_paths(self) -> None:
        require_path("--data", self.data)
        if self.val:
            require_path("--val", self.val)

    def job(self, assets: Path) -> Job:
        """Resolve the base model. If it is a run or a checkpoint, its assets are copied to the new folder `assets`."""
        assets.mkdir()
        task = component("task", self.task)
        if self.base is None:
            if task.needs_base:
                raise UserError(
                    f'--base is missing: "{self.task}" starts from a pretrained model. Give its hub name or folder.'
                )
            return Job(self.config(), None, assets)
        is_run = os.path.exists(Path(self.base, "run.json"))
        record, inherited = (self._from_run if is_run else self._from_model)(self.base, task, Assets(assets))
        return Job(self.config(inherited), record, assets, inherited)

    def final_config(self, job: Job, reading: Reading, resolved: TrainSettings, device: Device) -> Config:
        """Add the task's defaults for this data. The number of processes stays as it was resolved earlier."""
        task = job.task(device.torch_device(0))
        for_data = task.defaults_for(reading.tables["train"]) if "train" in reading.tables else {}
        config = self.config(job.inherited, for_data) if for_data else job.config
        return resolve(config.with_train(processes=resolved.processes, nodes=resolved.nodes), device)

    def _from_model(self, given: str, task: type[Task], assets: Assets) -> tuple[BaseRecord, dict[str, Any]]:
        """The base model's record, and the task settings that it fixes."""
        imported = task.import_base(Path(given), assets) if os.path.exists(given) else None
        if imported is None:
            return {"given": given, **pin(given, task)}, {}
        with writing(assets.folder):
            assets.save_tensors(BASE_WEIGHTS, dict(imported.weights))
        settings = task.Settings.model_validate(dict(imported.settings))
        record = {"given": given, **(pin(imported.base, task) if imported.base else {})}
        return record, settings.model_dump(mode="json", include=set(imported.settings))

    def _from_run(self, given: str, task: type[Task], assets: Assets) -> tuple[BaseRecord, dict[str, Any]]:
        path = Path(given)
        if (name := RunFolder(path).manifest()["settings"]["task"]["name"]) not in (self.task, *task.bases):
            taken = " or ".join(f'"{other}"' for other in (self.task, *task.bases))
            raise UserError(f'--base {path}: that is a run of "{name}". Give one of {taken}.')
        stored = StoredModel(path)
        weights = stored.merged(as_trained=True).state_dict()
        with writing(assets.folder):
            shutil.copytree(path / "assets", assets.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
            assets.folder.chmod(0o755)  # the run may be read-only
            assets.save_tensors(BASE_WEIGHTS, weights)
        fixed = marked(task.Settings, "architecture")
        record = (stored.job.base or {}) | {"given": str(path), "step": stored.checkpoint.step}
        return record, stored.job.config.settings["task"].model_dump(mode="json", include=fixed)


def resolve(config: Config, device: Device) -> Config:
    """Decide each `auto` that depends on the machine, and refuse what cannot run on it. No data is read for this."""
    settings, offered = config.train, device.precisions()
    precision = _usual_precision(config, device) if settings.precision == "auto" else settings.precision
    if precision not in offered:
        cause = f"the device {config.names['device']} cannot run it. Choose from: {', '.join(offered)}."
        raise UserError(cause, place=f"train.precision={precision}")
    form = settings.frozen
    if form == "auto":
        has_bf16 = not get_registry().hint("graftwork-scale")
        form = "bf16" if precision == "bf16" and "adapter" in config.names and has_bf16 else "fp32"
    make_storage(form)
    if form != "fp32" and "adapter" not in config.names:
        raise UserError(
            f"train.frozen={form}: without an adapter, all weights train. Add adapter=lora, or leave it out."
        )
    config = config.with_train(precision=precision, frozen=form)

    if settings.processes * settings.nodes > 1 and device.backend is None:
        raise UserError("train.processes: this device runs one process only. Set it to 1, or choose another device.")
    device.torch_device(settings.processes - 1)  # refuses more processes than accelerators
    if settings.strategy != "auto" and (cause := component("strategy", settings.strategy).unsuited(config.train)):
        raise UserError(f"{cause}.", place=f"train.strategy={settings.strategy}")
    return config


def _usual_precision(config: Config, device: Device) -> str:
    """The device's first precision that the strategy takes."""
    if config.train.cpu_precision and device.torch_device(0).type == "cpu":
        return config.train.cpu_precision
    strategy, offered = strategy_of(config.train), device.precisions()
    return next(
        (each for each in offered if not strategy.unsuited(config.with_train(precision=each).train)), offered[0]
    )


def strategy_of(settings: TrainSettings) -> type[Strategy]:
    """One process needs no strategy, unless a task has chosen a hidden one for itself."""
    if settings.processes * settings.nodes == 1 and not settings.strategy.startswith("_"):
        return Strategy
    chosen: type[Strategy] = component("strategy", "ddp" if settings.strategy == "auto" else settings.strategy)
    return chosen
