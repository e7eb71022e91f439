"""The model of a stored run: for use, for export, or as the base model of another."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.task import Task
from graftwork.errors import UserError
from graftwork.model import base
from graftwork.model.assembly import assemble, make_plain
from graftwork.model.job import Job, choose_device, make_storage
from graftwork.registry import get_registry
from graftwork.run import checkpoints
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import restore


class StoredModel:
    def __init__(self, run: Path, checkpoint: str | int = "best", moved_base: Path | None = None) -> None:
        self.manifest = manifest = RunFolder(run).manifest()
        # Inference must work even if the run's optimizer, device and strategy are not installed here.
        used = {group: manifest["settings"][group] for group in ("task", "adapter")}
        used["train"] = manifest["settings"]["train"] | {"strategy": "auto"}
        get_registry().require_origins(used, manifest.get("plugins", {}))
        self.job = Job(restore(used), base.moved(manifest["base"], moved_base), run / "assets")
        self.checkpoint = checkpoints.choose(run, checkpoint)

    def assemble(self, task: Task, device: Device, trained: bool = True) -> nn.Module:
        """Build the model on the CPU and in eval mode. If the checkpoint has averaged weights, those are loaded."""
        base.require_unchanged(self.job.base, self.manifest["created"])
        if trained and (cause := self.checkpoint.damage()):
            fix = "Restore it from a copy, or choose another with --checkpoint."
            raise UserError(f"{self.checkpoint.path} is damaged: {cause}. {fix}")
        with keeping_generators(device), torch.autocast("cpu", enabled=False):
            assembly = assemble(task, self.job.config.make("adapter"), device, self.job.config.train)
        if trained:
            assembly.load(self.checkpoint, averaged=True)
        self.originals = assembly.originals
        return assembly.model.eval()

    def merged(self, as_trained: bool = False) -> nn.Module:
        """The adapter folded into the fp32 weights. With `as_trained`, those are first rounded as in training."""
        task = self.job.task()
        model = self.assemble(task, choose_device("cpu"))
        if as_trained:
            make_storage(self.job.config.train.frozen).round(model, list(task.blocks(model)))
        return make_plain(model, self.job.config.make("adapter")).eval()
