"""DeepSpeed's ZeRO, through Fabric. CUDA only."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning_fabric.plugins import Precision
from lightning_fabric.strategies import DeepSpeedStrategy, Strategy
from torch import Tensor

from graftwork.device import Device
from graftwork.engine.objective import Objective
from graftwork.engine.strategies import Replicated
from graftwork.errors import UserError
from graftwork.settings import TrainSettings


def configuration(settings: TrainSettings, precision: str) -> dict[str, Any]:
    """The kernel marks a step's last micro-batch itself and has scaled the loss, so DeepSpeed's counts are 1.

    Weights stay fp32 under autocast, as with every other strategy.
    """
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.clip_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": settings.zero_stage, "contiguous_gradients": True, "overlap_comm": False},
        "torch_autocast": {"enabled": precision == "bf16", "dtype": "bfloat16"},
    }


def refuse_unsupported(settings: TrainSettings, device: Device, precision: str, coupled: bool) -> None:
    cause = None
    if device.torch_device(0).type != "cuda":
        cause = "it runs on CUDA only. Use train.strategy=fsdp, which runs on any device"
    elif importlib.util.find_spec("deepspeed") is None:
        cause = "the package is absent. Run `pip install 'graftwork[deepspeed]'`"
    elif settings.processes * settings.nodes == 1:
        cause = "one process has nothing to shard. Set train.processes"
    elif precision == "fp16" or settings.average:
        cause = "it takes neither fp16 nor train.average. Use bf16 without an average, or train.strategy=ddp"
    elif coupled and settings.zero_stage == 3:
        cause = "stage 3 needs all processes to call the model equally often. Set train.zero_stage=2"
    if cause:
        raise UserError(f"train.strategy=deepspeed: {cause}.")


class Zero(Replicated):
    equal_micro_batches = True

    def strategy(self) -> Strategy:
        return DeepSpeedStrategy(config=configuration(self.settings, self.precision))

    def precision_plugin(self) -> Any:
        return Precision()

    def set_up(self, objective: Objective, make_optimizer: Callable[[], torch.optim.Optimizer]) -> None:
        self.objective = objective
        self.parameters = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
        self.optimizer = make_optimizer()
        self.module, _ = self.fabric.setup(objective, self.optimizer)
        self.engine: Any = self.module._forward_module

    def backward(self, last: bool, *arguments: Any) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(self.module(*arguments, last))
        if not last:
            self.engine.step()  # only counts the micro-batch

    def gradient_norms(self) -> Tensor:
        from deepspeed.utils import safe_get_full_grad

        grads = map(safe_get_full_grad, self.parameters.values())
        return torch.stack([torch.zeros((), device=self.where) if g is None else g.float().norm() for g in grads])

    def update(self, factor: float | None) -> None:
        if factor is None:  # ZeRO offers no way to drop the gradients that it has partitioned
            raise UserError("A gradient is not finite, and deepspeed cannot skip a step. Lower optimizer.lr.")
        self.engine.step()  # clips by itself

    @contextmanager
    def whole(self) -> Iterator[None]:
        import deepspeed

        # Stage 3 gathers in each layer's forward, which processes with uneven shares would not match.
        partitioned = self.settings.zero_stage == 3
        with deepspeed.zero.GatheredParameters(list(self.objective.parameters()), enabled=partitioned), super().whole():
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.precision == "bf16")

    def full(self, tensor: Tensor) -> Tensor:
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")):
            return tensor.detach().cpu().clone()

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        from deepspeed.utils import safe_get_full_optimizer_state

        # Every flat partition has the same keys: counters as scalars, the rest sliced.
        keys: dict[str, Any] = next(iter(self.optimizer.state.values()), {})
        return {
            name: {
                key: safe_get_full_optimizer_state(p, key).cpu() if getattr(value, "ndim", 0) else value
                for key, value in keys.items()
            }
            for name, p in self.parameters.items()
            if keys
        }

    def load_optimizer_state(self, stored: dict[str, dict[str, Any]]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        keys = next(iter(stored.values()), {})
        sliced = [key for key, value in keys.items() if getattr(value, "ndim", 0)]
        for group in self.optimizer.param_groups if keys else ():
            for flat in group["params"]:
                self.optimizer.state[flat] = {
                    key: torch.zeros_like(flat) if key in sliced else torch.as_tensor(value).to(flat.device, copy=True)
                    for key, value in keys.items()
                }
        if link := getattr(self.engine.optimizer, "_lazy_init_hp_params_optimizer_state", None):
            link()
        for name, state in stored.items():
            for key in sliced:
                safe_set_full_optimizer_state(self.parameters[name], state[key].to(self.where), key)
