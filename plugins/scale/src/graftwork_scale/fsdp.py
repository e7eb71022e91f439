"""Fully sharded data parallelism, by torch's `fully_shard`.

Every call of a block gathers its weights from all processes, so they must all call the same blocks in the same order.
The kernel adds dummy micro-batches and chunks for that, and the model is unsharded for evaluation and generation.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from graftwork import Strategy, UserError, replace_parameters
from graftwork_scale.lazy import Lazy, on_disk


class _Root(nn.Module):
    """Holds the weights outside the blocks. They are whole while `function` runs, however it uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Collective:
    """One of FSDP's two collectives. It is left out while a process tries a batch alone."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.is_alone = function, False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return (torch.zeros if self.is_alone else torch.empty)(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return None if self.is_alone else self._function(output_tensor, input_tensor, **options)


class Fsdp(Strategy):
    equal_micro_batches = equal_calls = True
    defer = staticmethod(on_disk)

    @classmethod
    def unsuited(cls, settings: Any) -> str | None:
        if settings.precision == "fp16":
            return "it cannot scale fp16 losses. Set train.precision to bf16 or fp32"
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            return "this torch cannot shard a weight that one process does not use. Upgrade it to 2.13, or use ddp"
        return None

    @classmethod
    def shares(cls, settings: Any) -> tuple[float, float, float]:
        share = 1 / (settings.processes * settings.nodes)
        return share, share, share

    def place(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, self.world.device.type)  # type: ignore[arg-type]
        self._gather, self._scatter = _Collective(dist.all_gather_into_tensor), _Collective(dist.reduce_scatter_tensor)
        self._root = cast(Any, _Root(model))
        self._units: list[Any] = [*_separable(model, blocks), self._root]
        self._order = 0
        for number, unit in enumerate(self._units):
            replace_parameters(unit, self._on_device)  # a block at a time, so that the model is never whole
            compressed: Any = {weight for weight in unit.parameters() if isinstance(weight, Lazy)}
            fully_shard(unit, mesh=self._mesh, ignored_params=compressed)
            unit.set_reduce_scatter_unused_params(True)
            unit.set_custom_all_gather(self._gather)
            unit.set_custom_reduce_scatter(self._scatter)
            unit.register_forward_pre_hook(functools.partial(self._note_call, number))
        self._root(lambda: None)  # FSDP takes the first module that is called for the root
        self._root.reshard()

    def _on_device(self, weight: Tensor, holders: list[tuple[nn.Module, str]]) -> Tensor:
        module, name = holders[0]
        if weight.ndim == 0:
            raise UserError(f"train.strategy=fsdp cannot shard the scalar {name}. Use ddp, or give it shape [1].")
        stored_as = f"{name}_stored"
        if not isinstance(weight, Lazy) or hasattr(module, stored_as):
            return weight
        if weight.streamed:
            return weight.placed(self.world.device)
        # A compressed weight's bytes become a frozen parameter, which FSDP shards like any other.
        module.register_parameter(stored_as, nn.Parameter(weight.fetch(), requires_grad=False))
        return Lazy(weight, lambda: _full(getattr(module, stored_as)), weight.decode, device=self.world.device)

    def _note_call(self, number: int, *_: Any) -> None:
        self._order = hash((self._order, number)) % 2**31

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        shards = dict(self._root.named_parameters())
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        wholes = dict(self._root.named_parameters())
        versions = {name: whole._version for name, whole in wholes.items() if whole is not shards[name]}
        order = self._order
        yield
        self._order = order
        for name, version in versions.items():  # `before_epoch` may freeze, unfreeze or change weights
            shards[name].requires_grad_(wholes[name].requires_grad)
            if wholes[name]._version != version:
                shards[name].detach().copy_(self.part(shards[name], wholes[name].detach()))
        for unit in self._units:
            unit.set_reshard_after_forward(unit is not self._root, recurse=False)
        self._root.reset_iter_state()

    def try_alone(self, loss: Callable[[], Tensor]) -> None:
        self._gather.is_alone = self._scatter.is_alone = True
        try:
            self._root(loss).backward()
        finally:
            self._root.reset_iter_state()
            self._gather.is_alone = self._scatter.is_alone = False
            self._order = 0

    def backward(self, last: bool, *arguments: Any) -> None:
        self.fabric.backward(self._root(functools.partial(self.module, *arguments)))

    def gradient_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        # Blocks of equal size can be gathered crosswise without any error from torch.
        highest, negated_lowest = self.world.max([self._order, -self._order])
        if highest != -negated_lowest:
            raise UserError(
                "the processes have called the model's blocks in different orders. "
                "Leave those that are not always called out of the task's `blocks`, or use ddp.",
                place="train.strategy=fsdp",
            )
        squares = torch.stack(torch._foreach_norm(self._local_gradients(parameters))).float().square()
        dist.all_reduce(squares)
        return squares.sqrt()

    def step(self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], factor: float) -> None:
        if factor != 1:  # a fused optimizer's own scale does not mix with sharded tensors
            torch._foreach_mul_(self._local_gradients(parameters), factor)
        optimizer.step()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.whole(tensor.dtype) if isinstance(tensor, Lazy) else _full(tensor)

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None).clone()

    @torch.no_grad()
    def _local_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [gradient.to_local() for gradient in self.gradients(parameters)]


def _full(tensor: Any) -> Tensor:
    values: Tensor = tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()
    return values


def _separable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that are sharded one by one. Others stay with the root: those that share weights, and single layers,
    whose weights a model often reads without calling them.
    """
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))

    def is_separable(block: nn.Module) -> bool:
        own = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
        is_called = type(block).forward is not nn.Module.forward
        is_one_layer = hasattr(block, "weight")
        return bool(own) and is_called and not is_one_layer and all(uses[weight] == own[weight] for weight in own)

    return list(filter(is_separable, blocks))
