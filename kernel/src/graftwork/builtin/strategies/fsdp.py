"""Fully sharded data parallelism: each process holds some rows of every weight, gradient and optimizer state.

torch's `fully_shard` needs all processes to call the same blocks in the same order. Tasks do not: shares are uneven,
`step.chunked` recomputes, and one process alone generates. So here a process that needs a block says so, and the
others, whatever they are doing, answer at their own next request. One block is whole at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from graftwork import LazyWeight, Strategy, UserError
from graftwork.contracts.strategy import gradients
from graftwork.contracts.weights import Holders, hold, replace_parameters
from graftwork.packing import transient

_NOTHING = -1


@dataclass
class _Weight:
    rows: Tensor
    """This process's, padded to the same number in all."""
    length: int
    holders: Holders
    in_use: LazyWeight
    """What the model holds while it runs."""
    at_rest: Tensor
    """What it holds otherwise, for the optimizer: a DTensor over `rows`."""


class Fsdp(Strategy):
    @classmethod
    def unsuited(cls, settings: Any) -> str | None:
        if settings.precision == "fp16":
            return "it cannot scale fp16 losses. Set train.precision to bf16 or fp32"
        return None

    @classmethod
    def shares(cls, settings: Any) -> tuple[float, float, float]:
        share = 1 / (settings.processes * settings.nodes)
        return share, share, share

    def place(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, self.world.device.type)  # type: ignore[arg-type]
        self._units: list[list[_Weight]] = []
        self._gathered: tuple[int, list[Tensor]] = (_NOTHING, [])
        self._with_gradients: set[int] = set()
        self._is_alone = False
        block_of = {module: block for block in blocks for module in block.modules()}
        numbers: dict[nn.Module, int] = {}

        def shard(weight: Tensor, holders: Holders) -> Tensor:
            module, name = holders[0]
            if weight.ndim == 0:
                raise UserError(f"train.strategy=fsdp cannot shard the scalar {name}. Use ddp, or give it shape [1].")
            unit = numbers.setdefault(block_of.get(module, module), len(numbers))  # outside blocks, a layer is a unit
            if unit == len(self._units):
                self._units.append([])
            self._units[unit].append(self._shard(weight, holders, unit))
            return self._units[unit][-1].at_rest

        replace_parameters(model, shard)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.world.device))

    def _shard(self, weight: Tensor, holders: Holders, unit: int) -> _Weight:
        fetch, device = functools.partial(self._fetch, unit, len(self._units[unit])), self.world.device
        if isinstance(weight, LazyWeight) and not weight.streamed:  # frozen in fewer bits, and sharded in that form
            stored, frozen = weight.fetch(), LazyWeight(weight, fetch, weight.decode, device=device)
            return _Weight(self._own_rows(stored), len(stored), holders, frozen, frozen)
        rows = self._own_rows(weight.detach().to(weight.dtype, copy=True))
        in_use = LazyWeight(weight, fetch, device=device)
        if weight.is_floating_point():
            in_use.requires_grad_().register_post_accumulate_grad_hook(lambda _: self._with_gradients.add(unit))
        at_rest = nn.Parameter(self._distributed(rows, weight.shape), weight.requires_grad)
        return _Weight(rows, len(weight), holders, in_use, at_rest)

    def _padded(self, whole: Tensor) -> Tensor:
        extra = -len(whole) % self.world.size
        return F.pad(whole, (*[0, 0] * (whole.ndim - 1), 0, extra)) if extra else whole.contiguous()

    def _own_rows(self, whole: Tensor) -> Tensor:
        return self._padded(whole).chunk(self.world.size)[self.world.rank].to(self.world.device, copy=True)

    def _distributed(self, rows: Tensor, shape: torch.Size) -> DTensor:
        real = rows[: max(0, shape[0] - self.world.rank * len(rows))]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(real, self._mesh, [Shard(0)], shape=shape, stride=stride)

    @contextmanager
    def running(self, alone: bool = False) -> Iterator[None]:
        weights = [weight for unit in self._units for weight in unit if weight.in_use is not weight.at_rest]
        for weight in weights:
            hold(weight.in_use.requires_grad_(weight.at_rest.requires_grad), weight.holders)
        self._is_alone, self.world.before_exchange = alone, self._serve
        try:
            yield
            self._serve()
        finally:
            self._is_alone, self.world.before_exchange, self._gathered = False, None, (_NOTHING, [])
            for weight in weights:
                weight.in_use.grad = None
                hold(weight.at_rest.requires_grad_(weight.in_use.requires_grad), weight.holders)

    def _fetch(self, unit: int, index: int) -> Tensor:
        if self._gathered[0] != unit:
            self._gathered = (_NOTHING, [])
            self._exchange(unit)
        return self._gathered[1][index]

    def _serve(self) -> None:
        """Answer the others until none of them needs anything."""
        while self._exchange(_NOTHING):
            pass

    @torch.no_grad()
    def _exchange(self, wanted: int) -> bool:
        """One round, in which all say what they want gathered, and whose gradients they hold. False if nothing."""
        own = torch.zeros(2, len(self._units), dtype=torch.int32)
        own[0, list(self._with_gradients)] = 1
        if wanted != _NOTHING:
            own[1, wanted] = 1
        self._with_gradients.clear()
        if not self._is_alone:
            dist.all_reduce(own, group=self.world.hosts)
        for is_gather, unit in own.nonzero().tolist():
            if not is_gather:
                self._reduce(self._units[unit])
            elif unit == wanted:
                self._gathered = (unit, self._gather(self._units[unit]))
            else:
                self._gather(self._units[unit])  # for another process
        return bool(own.any())

    def _gather(self, unit: list[_Weight]) -> list[Tensor]:
        wholes = []
        for weight in unit:
            shape = (len(weight.rows) * self.world.size, *weight.rows.shape[1:])
            wholes.append(transient.empty(shape, weight.rows.dtype, weight.rows.device))
        if self._is_alone:
            torch._foreach_zero_(wholes)
        else:
            pairs = zip(wholes, unit, strict=True)
            for work in [dist.all_gather_into_tensor(whole, w.rows, async_op=True) for whole, w in pairs]:
                work.wait()
        return [whole[: weight.length] for whole, weight in zip(wholes, unit, strict=True)]

    def _reduce(self, unit: list[_Weight]) -> None:
        for weight in (weight for weight in unit if weight.at_rest.requires_grad):
            gradient, weight.in_use.grad = weight.in_use.grad, None
            if self._is_alone:
                continue
            rows = torch.empty_like(weight.rows)
            whole = rows.new_zeros(weight.in_use.shape) if gradient is None else gradient
            dist.reduce_scatter_tensor(rows, self._padded(whole))
            own = self._distributed(rows.div_(self.world.size), weight.at_rest.shape)
            weight.at_rest.grad = own if weight.at_rest.grad is None else weight.at_rest.grad.add_(own)

    def gradient_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        squares = torch.stack(torch._foreach_norm(_local_gradients(parameters))).float().square()
        dist.all_reduce(squares)
        return squares.sqrt()

    def step(self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], factor: float) -> None:
        if factor != 1:  # a fused optimizer's own scale does not mix with sharded tensors
            torch._foreach_mul_(_local_gradients(parameters), factor)
        optimizer.step()

    def whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, LazyWeight):
            with self.running():
                return tensor.whole(tensor.dtype)
        return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return self._distributed(self._own_rows(whole), whole.shape)


@torch.no_grad()
def _local_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [gradient.to_local() for gradient in gradients(parameters)]
