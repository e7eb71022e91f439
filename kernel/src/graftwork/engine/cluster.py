"""Where this process stands among the others, and Fabric built explicitly from the device's answers."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.accelerators import Accelerator
from lightning_fabric.plugins import MixedPrecision, Precision
from lightning_fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning_fabric.strategies import Strategy

from graftwork.compose import Config
from graftwork.device import Device
from graftwork.engine.world import World
from graftwork.errors import UserError

log = logging.getLogger("graftwork")

TIMEOUT = timedelta(hours=12)
"""The others wait this long while the first process prepares the data."""


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1
    address: str = "env://"

    @property
    def processes(self) -> int:
        return self.size // self.nodes


def outside_launcher() -> Seat | None:
    """This process's seat, if torchrun or srun started several."""
    env = os.environ
    if "LOCAL_RANK" in env and "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        size = int(env["WORLD_SIZE"])
        return Seat(int(env["RANK"]), size, int(env["LOCAL_RANK"]), size // int(env.get("LOCAL_WORLD_SIZE", size)))
    # A batch script and an interactive shell have SLURM_NTASKS too, though only one process runs.
    size = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    in_script = "SLURM_STEP_ID" not in env and env.get("ENVIRONMENT") == "BATCH"
    if (
        size > 1
        and "SLURM_PROCID" in env
        and not in_script
        and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    ):
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        if size % nodes:
            raise UserError(f"SLURM: {size} tasks do not divide among {nodes} nodes. Set --ntasks-per-node.")
        host = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(
            env.get("SLURM_NODELIST", "localhost")
        )
        port = env.get("MASTER_PORT") or 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
        return Seat(int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), nodes, f"tcp://{host}:{port}")
    return None


@contextmanager
def join(seat: Seat, device: Device, config: Config) -> Iterator[World]:
    """Set the device up and meet the other processes. Only the first one speaks."""
    where = device.torch_device(seat.local_rank)
    with device.session(seat.local_rank, seat.processes, choose_precision(config, device)):
        if seat.size == 1:
            yield World(where)
            return
        if seat.rank:
            log.setLevel(logging.ERROR)
        dist.init_process_group(device.backend, seat.address, TIMEOUT, seat.size, seat.rank)
        yield World(where, seat.rank, seat.size, dist.new_group(timeout=TIMEOUT))
        # Not after an error: the others may be inside a collective, and this would wait for them.
        dist.destroy_process_group()


def choose_precision(config: Config, device: Device) -> str:
    asked, offered, name = config.train.precision, device.precisions(), config.names["device"]
    if asked != "auto" and asked not in offered:
        raise UserError(f"train.precision={asked}: the device {name} cannot run it. Choose from: {', '.join(offered)}.")
    return offered[0] if asked == "auto" else asked


def precision_plugin(precision: str, device: torch.device) -> Precision:
    if precision == "fp16":
        return MixedPrecision("16-mixed", device.type, scaler=torch.amp.GradScaler(device.type))
    return MixedPrecision("bf16-mixed", device.type) if precision == "bf16" else Precision()


def launch(strategy: Strategy, seat: Seat, device: Device, precision: Precision) -> Fabric:
    """Fabric on processes that already run. Its own launcher would execute the command line again."""
    strategy.precision = precision
    # Given several CPUs or GPUs, Fabric insists on its own accelerator, which then follows from them.
    if seat.size == 1 or device.torch_device(0).type not in ("cpu", "cuda"):
        strategy.accelerator = _Accelerator()
    if seat.size > 1:
        parallel: Any = strategy
        parallel.parallel_devices = [device.torch_device(index) for index in range(seat.processes)]
        parallel.cluster_environment = _Environment(seat)
    fabric = Fabric(strategy=strategy, devices=seat.processes, num_nodes=seat.nodes)
    fabric.launch()
    assert fabric.world_size == seat.size
    return fabric


class _Accelerator(Accelerator):
    """`Device.session` has done the set-up; Fabric is left nothing to guess."""

    def setup_device(self, device: torch.device) -> None:
        return None

    def teardown(self) -> None:
        return None

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return []

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "graftwork"


class _Environment(LightningEnvironment):
    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self.seat = seat

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.seat.local_rank

    def node_rank(self) -> int:
        return self.seat.rank // self.seat.processes
