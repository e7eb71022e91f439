"""How weights, gradients and optimizer state lie among the processes: whole in each, or sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from graftwork.device import Device
from graftwork.engine import cluster
from graftwork.engine.objective import Objective
from graftwork.errors import UserError
from graftwork.settings import TrainSettings
from graftwork.weights import persistent_buffers


class Replicated:
    """One process, or DDP: every process holds everything."""

    equal_micro_batches = False
    """Whether every backward pass is a collective, so that all processes must make as many."""
    scales_in_optimizer = True

    def __init__(self, settings: TrainSettings, seat: cluster.Seat, device: Device, precision: str) -> None:
        self.settings, self.seat, self.precision = settings, seat, precision
        self.where = device.torch_device(seat.local_rank)
        self.fabric = cluster.launch(self.strategy(), seat, device, self.precision_plugin())
        self.scaler: torch.amp.GradScaler | None = getattr(self.fabric.strategy.precision, "scaler", None)

    def strategy(self) -> Strategy:
        if self.seat.size == 1:
            return SingleDeviceStrategy(self.where)
        # Looking for unused parameters also stops DDP from rebuilding its buckets after the first step.
        # That would sum a resumed run's first gradients in another order than an unbroken run's.
        return DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)

    def precision_plugin(self) -> Any:
        return cluster.precision_plugin(self.precision, self.where)

    def set_up(self, objective: Objective, make_optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self.objective = objective
        self.module = self.fabric.setup_module(objective)
        self.optimizer = make_optimizer()  # after sharding, which replaces the parameters
        self.parameters = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around all micro-batches of a step. Afterwards the gradients are those of the whole batch."""
        yield

    def backward(self, last: bool, *arguments: Any) -> None:
        with nullcontext() if last else self.fabric.no_backward_sync(self.module):
            self.fabric.backward(self.module(*arguments, last))

    def gradient_norms(self) -> Tensor:
        """One for each of `parameters`, the same in every process."""
        for parameter in self.parameters.values():
            if parameter.grad is None:  # or the update would depend on the layout
                parameter.grad = torch.zeros_like(parameter)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        return torch.stack(torch._foreach_norm(self._gradients())).float()

    def update(self, factor: float | None) -> None:
        """Apply the gradients, times `factor`; with `None`, drop them."""
        if factor is not None:
            self._step(factor)
        if self.scaler:
            self.scaler.update()
        self.optimizer.zero_grad()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Let a task use the model outside a step, the same in every process."""
        if self.seat.size > 1:
            for buffer in persistent_buffers(self.objective.model).values():
                dist.broadcast(buffer, src=0)
        yield

    def autocast(self) -> AbstractContextManager[Any]:
        return self.fabric.autocast()

    def full(self, tensor: Tensor) -> Tensor:
        """The whole of a weight or of its optimizer state. Every process must ask."""
        return tensor.detach()

    def like(self, parameter: Tensor, full: Tensor) -> Tensor:
        """This process's part of `full`, which has the shape of `parameter`."""
        return full.to(parameter.device)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Each parameter's state, by name and whole, so that any strategy can load it."""
        return {
            name: {key: self.full(v) if isinstance(v, Tensor) else v for key, v in self.optimizer.state[p].items()}
            for name, p in self.parameters.items()
            if p in self.optimizer.state
        }

    def load_optimizer_state(self, stored: dict[str, dict[str, Any]]) -> None:
        names = {parameter: name for name, parameter in self.parameters.items()}
        ordered = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state = {
            index: {
                key: self.like(p, value)
                if isinstance(value, Tensor) and value.ndim and value.shape == p.shape
                else value
                for key, value in stored[names[p]].items()
            }
            for index, p in enumerate(ordered)
            if names[p] in stored
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def _step(self, factor: float) -> None:
        optimizer: Any = self.optimizer
        # A fused optimizer scales as it reads, which spares a pass over all gradients. GradScaler asks in this way.
        if self.scales_in_optimizer and getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.grad_scale = None if factor == 1 else torch.full((), 1 / factor, device=self.where)
        elif factor != 1:
            torch._foreach_mul_(self._gradients(), factor)
        optimizer.step()

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]


class Sharded(Replicated):
    """FSDP2 on the task's blocks.

    A task may call its model any number of times, and processes may differ in that. So the weights
    are gathered once, for the whole step, and the gradients are scattered once, in a fixed order.
    """

    scales_in_optimizer = False  # a plain scale does not mix with sharded tensors

    def strategy(self) -> Strategy:
        return ModelParallelStrategy(self._shard, data_parallel_size=self.seat.size, tensor_parallel_size=1)

    def _shard(self, objective: Any, mesh: Any) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        for name, parameter in objective.model.named_parameters():
            if parameter.ndim == 0:
                raise UserError(f"train.strategy=fsdp cannot shard the scalar {name}. Use ddp, or give it shape [1].")
            parameter.data = parameter.data.contiguous()
        uses: dict[nn.Parameter, int] = {}
        for _, parameter in objective.named_parameters(remove_duplicate=False):
            uses[parameter] = uses.get(parameter, 0) + 1
        # A block that shares a weight with another stays with the root, which holds both.
        blocks = [b for b in objective.task.blocks(objective.model) if all(uses[p] == 1 for p in b.parameters())]
        self.units: list[Any] = [*blocks, objective.to(self.where)]
        for unit in self.units:
            fully_shard(unit, mesh=mesh["data_parallel"], reshard_after_forward=False)
        sharded: nn.Module = objective
        return sharded

    def set_up(self, objective: Objective, make_optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        super().set_up(objective, make_optimizer)
        with torch.no_grad(), self.whole():  # FSDP takes the first module that is called for its root
            self._touch()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        root = self.units[-1]
        root.set_requires_gradient_sync(False)
        root.set_reshard_after_backward(False)
        with self.whole():
            yield
            root.set_requires_gradient_sync(True)
            root.set_reshard_after_backward(True)
            self._touch().backward()

    def backward(self, last: bool, *arguments: Any) -> None:
        self.fabric.backward(self.module(*arguments, last))

    def gradient_norms(self) -> Tensor:
        squares = super().gradient_norms().square()
        dist.all_reduce(squares)
        return squares.sqrt()

    @contextmanager
    def whole(self) -> Iterator[None]:
        for unit in self.units:
            unit.unshard()
        with super().whole():
            yield
        for unit in self.units:
            unit.reshard()

    def full(self, tensor: Tensor) -> Tensor:
        gather = getattr(tensor.detach(), "full_tensor", None)
        return gather().cpu() if gather else tensor.detach()

    def like(self, parameter: Any, full: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(full.to(self.where), parameter.device_mesh, parameter.placements, src_data_rank=None)

    def _gradients(self) -> list[Tensor]:
        shards: list[Any] = super()._gradients()
        with torch.no_grad():
            return [shard.to_local() for shard in shards]

    def _touch(self) -> Tensor:
        zero: Tensor = self.module(None, None, {}, 1, True)
        return zero


def choose_strategy(settings: TrainSettings, device: Device, precision: str, coupled: bool) -> type[Replicated]:
    """Refuses, before any data is read, what cannot run."""
    several = settings.processes * settings.nodes > 1
    if several and device.backend is None:
        raise UserError("train.processes: this device runs one process only. Set it to 1, or choose another device.")
    device.torch_device(settings.processes - 1)  # refuses more processes than accelerators
    if settings.strategy == "deepspeed":
        from graftwork.engine.deepspeed import Zero, refuse_unsupported

        refuse_unsupported(settings, device, precision, coupled)
        return Zero
    if settings.strategy == "fsdp" and several:
        if precision == "fp16":
            raise UserError("train.strategy=fsdp cannot scale fp16 losses. Set train.precision to bf16 or fp32.")
        return Sharded
    return Replicated
