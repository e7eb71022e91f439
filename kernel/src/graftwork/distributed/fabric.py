"""Setting Fabric up in processes that are already running. It is given every setting, so it detects none."""

from __future__ import annotations

from typing import Any

import torch

from graftwork.contracts.world import World
from graftwork.host import importing_fabric

with importing_fabric():
    from lightning_fabric import Fabric
    from lightning_fabric.accelerators import CPUAccelerator
    from lightning_fabric.plugins import MixedPrecision, Precision
    from lightning_fabric.plugins.environments import LightningEnvironment
    from lightning_fabric.strategies import SingleDeviceStrategy


def make_fabric(strategy: Any, world: World, precision: str) -> Fabric:
    kind, mixed = world.device.type, Precision()
    if precision == "fp16":
        mixed = MixedPrecision("16-mixed", kind, scaler=torch.amp.GradScaler(kind))
    elif precision == "bf16":
        mixed = MixedPrecision("bf16-mixed", kind)
    plugins: list[Any] = [mixed, _Environment(world)]
    if strategy is None:
        return Fabric(accelerator=_AnyDevice(), strategy=SingleDeviceStrategy(world.device), devices=1, plugins=plugins)
    strategy.parallel_devices = [world.device] * (world.size // world.nodes)  # it uses only this process's
    accelerator = kind if kind in ("cpu", "cuda") else _AnyDevice()  # for those two, it insists on its own
    fabric = Fabric(accelerator=accelerator, strategy=strategy, devices=1, num_nodes=world.nodes, plugins=plugins)
    fabric.launch()
    return fabric


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """`Device.session` has done that."""


class _Environment(LightningEnvironment):
    creates_processes_externally = True

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def local_rank(self) -> int:
        return self.world.local_rank

    def node_rank(self) -> int:
        return self.world.rank // (self.world.size // self.world.nodes)
