"""Finding this process's rank, and joining the process group."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from graftwork.contracts.device import Device
from graftwork.contracts.world import World
from graftwork.errors import UserError
from graftwork.host import importing_fabric

with importing_fabric():
    from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

log = logging.getLogger("graftwork")

TIMEOUT = timedelta(minutes=30)
PREPARATION_TIMEOUT = timedelta(hours=12)
"""The others wait this long only while the first process prepares the data."""


@dataclass(frozen=True)
class ProcessInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1
    rendezvous: str = "env://"


class _Slurm(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Fabric would insist on --ntasks-per-node."""


def outside_launcher() -> ProcessInfo | None:
    """This process's rank and the world size, if torchrun or srun has started several processes."""
    env = os.environ
    if "LOCAL_RANK" in env and "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        torchrun = TorchElasticEnvironment()
        nodes = torchrun.world_size() // int(env.get("LOCAL_WORLD_SIZE", torchrun.world_size()))
        return ProcessInfo(torchrun.global_rank(), torchrun.world_size(), torchrun.local_rank(), nodes)
    # A batch script has SLURM's variables too, though only one process runs.
    in_script = "SLURM_STEP_ID" not in env and env.get("ENVIRONMENT") == "BATCH"
    if "SLURM_PROCID" not in env or in_script or not _Slurm.detect() or (slurm := _Slurm()).world_size() == 1:
        return None
    size, nodes = slurm.world_size(), int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
    if size % nodes:
        raise UserError(f"SLURM: {size} tasks do not divide among {nodes} nodes. Set --ntasks-per-node.")
    rendezvous = f"tcp://{slurm.main_address}:{slurm.main_port}"
    return ProcessInfo(slurm.global_rank(), size, int(env.get("SLURM_LOCALID", 0)), nodes, rendezvous)


@contextmanager
def join(process: ProcessInfo, device: Device, precision: str) -> Iterator[World]:
    """Set the device up and join the process group. Only the first process logs."""
    where = device.torch_device(process.local_rank)
    with device.session(process.local_rank, process.size // process.nodes, precision):
        if process.size == 1:
            yield World(where)
            return
        if process.rank:
            log.setLevel(logging.ERROR)
        dist.init_process_group(device.backend, process.rendezvous, TIMEOUT, process.size, process.rank)
        groups = dist.new_group(timeout=TIMEOUT, backend="gloo"), dist.new_group(timeout=TIMEOUT)
        yield World(where, process.rank, process.size, process.local_rank, process.nodes, *groups)
        # Not after an error: the others may be inside a collective, and this would wait for them.
        dist.destroy_process_group()


def group_with_long_timeout(world: World) -> object:
    return dist.new_group(timeout=PREPARATION_TIMEOUT, backend="gloo") if world.size > 1 else None
