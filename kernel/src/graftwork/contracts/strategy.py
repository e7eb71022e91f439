"""What a strategy implements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from graftwork.contracts.storage import Defer
from graftwork.contracts.weights import place
from graftwork.contracts.world import World
from graftwork.settings.schema import TrainSettings

if TYPE_CHECKING:
    from lightning_fabric import Fabric

OptimizerState = Mapping[str, dict[str, Any]]
"""Each parameter's state by its name, so that any strategy can load what any other has saved."""


class Strategy:
    """How weights, gradients and optimizer state are distributed. This base class is for a single process.

    `settings` are `train.*`, resolved. `world` has this process's `rank` and `device`, and the world `size`.
    """

    equal_micro_batches: ClassVar[bool] = False
    """Whether every backward pass is a collective, so that all processes must make as many."""
    equal_calls: ClassVar[bool] = False
    """Whether every call of a block is a collective. `Step.chunked` then makes as many calls in all processes."""
    defer: Defer | None = None
    """As `Storage.defer`, for a strategy in which no process should hold the whole model."""

    def __init__(self, settings: TrainSettings, world: World) -> None:
        self.settings, self.world = settings, world

    @classmethod
    def unsuited(cls, settings: TrainSettings) -> str | None:
        """Why it cannot train with these settings, and the fix. Asked before any data is read."""
        return None

    @classmethod
    def shares(cls, settings: TrainSettings) -> tuple[float, float, float]:
        """How much of the weights, the gradients and the optimizer's state one process holds; 1 is one copy."""
        return 1, 1, 1

    def fabric_strategy(self) -> Any:
        """The strategy that Fabric runs; `None` if Fabric only handles this process's precision."""
        return None

    def place(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Move the model, which was built on the CPU, to the device. The optimizer gets the parameters it then has.

        `blocks` may be sharded one by one. It is empty if the task needs all weights at once, as for a penalty.
        """
        place(model, self.world.device)

    def wrap(self, fabric: Fabric, objective: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Get ready for `backward`. Calling `objective` gives a loss that is to be averaged over the processes."""
        self.fabric, self.module = fabric, objective
        if self.world.size > 1 or self.settings.precision != "fp32":  # otherwise the wrapper would only cost time
            self.module = fabric.setup_module(objective, move_to_device=False)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Inside this block, each process can use the model on its own to evaluate or generate, but not to train."""
        yield

    def try_alone(self, loss: Callable[[], Tensor]) -> None:
        """Forward and backward without communication, to see whether they fit in memory. The result is not used."""
        loss().backward()

    def backward(self, last: bool, *arguments: Any) -> None:
        """Run the forward and backward pass of one micro-batch, which may be the step's `last`."""
        self.fabric.backward(self.module(*arguments))

    @staticmethod
    def gradients(parameters: Sequence[Tensor]) -> list[Any]:
        """Return the gradients.

        A parameter without one gets zeros, so that its update does not depend on how the batch is divided.
        """
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:  # norms and most optimizers take no other kind
                parameter.grad = parameter.grad.to_dense()
        return [parameter.grad for parameter in parameters]

    def gradient_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return each parameter's gradient norm, which must be the same in every process."""
        return torch.stack(torch._foreach_norm(self.gradients(parameters))).float()

    def step(self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], factor: float) -> None:
        """Apply the gradients, times `factor`."""
        fused: Any = optimizer
        if getattr(fused, "_step_supports_amp_scaling", False) and self.world.device.type in ("cpu", "cuda"):
            # A fused optimizer can scale the gradients as it reads them, as it does for GradScaler. That saves a pass.
            fused.grad_scale = None if factor == 1 else torch.full((), 1 / factor, device=self.world.device)
        elif factor != 1:
            torch._foreach_mul_(self.gradients(parameters), factor)
        optimizer.step()

    def whole(self, tensor: Tensor) -> Tensor:
        """Gather a full weight or optimizer state tensor. Every process calls this, in the same order."""
        return tensor.detach()

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """This process's part of `whole`, which has the shape of `parameter`."""
        return whole.to(parameter.device, copy=True)

    def optimizer_state(self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> OptimizerState:
        """The optimizer state to save. Its tensors go through `whole`, one at a time."""
        return {name: dict(optimizer.state[p]) for name, p in parameters.items() if p in optimizer.state}

    def load_optimizer_state(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], stored: OptimizerState
    ) -> None:
        """Each entry of `stored` is read from disk when it is looked up."""

        def loaded(parameter: Tensor, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return self.part(parameter, value) if value.ndim and value.shape == parameter.shape else value.clone()

        names = {parameters[name]: name for name in stored if name in parameters}
        ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state = {
            index: {key: loaded(parameter, value) for key, value in stored[names[parameter]].items()}
            for index, parameter in enumerate(ordered)
            if parameter in names
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
