"""A job as `graftwork_estimate_memory` sees it, before any weight is loaded."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from graftwork.contracts.device import Device
from graftwork.model.assembly import assemble
from graftwork.model.job import Job
from graftwork.registry import component
from graftwork.settings.compose import restore
from graftwork.settings.layers import to_layer
from graftwork.training.memory import explaining_a_large_model
from graftwork.training.request import strategy_of


class Outline:
    def __init__(self, job: Job, device: Device) -> None:
        self._job, self.device, self.settings = job, device, job.config.train
        self.has_base = job.base is not None
        self.adapter, self.optimizer = job.config.make("adapter"), job.config.make("optimizer")
        self.strategy, self.storage = strategy_of(self.settings), component("storage", self.settings.frozen)()

    def build(self) -> tuple[nn.Module, list[nn.Module]]:
        """The adapted model and its blocks. A pretrained model's weights are not read."""
        task = self._job.task(with_weights=False)
        with explaining_a_large_model():
            model = assemble(task, self.adapter, self.device, self.settings).model
        return model, list(task.blocks(model))

    def changed(self, settings: Sequence[str]) -> Outline:
        """The same job with other settings, each as KEY=VALUE."""
        config = restore(self._job.config.to_json(), to_layer(settings))
        return Outline(Job(config, self._job.base, self._job.assets), self.device)
