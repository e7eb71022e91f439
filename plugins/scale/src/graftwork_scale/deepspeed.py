"""DeepSpeed's ZeRO, stages 1 and 2: every process holds all weights, and a part of the optimizer's state."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from graftwork import Strategy, Task, UserError
from graftwork_scale.lazy import Lazy

_ONE_FIXED_OPTIMIZER = "train.strategy=deepspeed takes no phases, freezing, unfreezing or after_step. Use ddp or fsdp."


def configuration(settings: Any) -> dict[str, Any]:
    """The kernel marks a step's last micro-batch itself and has scaled the loss, so DeepSpeed's counts are 1.

    Weights and gradients stay fp32 under autocast, as with every other strategy.
    """
    autocast = {"enabled": settings.precision == "bf16", "dtype": "bfloat16", "lower_precision_safe_modules": []}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.clip_norm or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": settings.zero_stage, "reduce_bucket_size": 2**25, "overlap_comm": False},
        "torch_autocast": autocast,
    }


class Zero(Strategy):
    """Not through Fabric's strategy, which refuses the CPU and any choice of `device.ids`."""

    equal_micro_batches = True

    @classmethod
    def unsuited(cls, settings: Any) -> str | None:
        if importlib.util.find_spec("deepspeed") is None:
            return "the package is not installed. Run `graftwork install deepspeed`"
        if settings.processes * settings.nodes == 1:
            return "one process has nothing to shard. Set train.processes"
        if settings.precision == "fp16" or settings.average:
            return "it takes neither fp16 nor train.average. Use bf16 without an average, or train.strategy=ddp"
        if settings.keep_base:
            return "it does not take train.keep_base. Set that to 0, or use train.strategy=ddp"
        return None

    @classmethod
    def shares(cls, settings: Any) -> tuple[float, float, float]:
        return 1, 1, 1 / (settings.processes * settings.nodes)

    def wrap(self, fabric: Any, objective: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # ZeRO updates its own copy of the weights, and writes that over whatever `after_step` has done.
        if len(optimizers) > 1 or hasattr(self, "engine") or type(objective.task).after_step is not Task.after_step:  # type: ignore[union-attr]
            raise UserError(_ONE_FIXED_OPTIMIZER)
        device = self.world.device
        os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0))
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        if device.type == "cpu":  # it would compile collectives that need its own launcher
            importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.engine, *_ = deepspeed.initialize(
            argparse.Namespace(device_rank=device.index or 0),
            objective,
            optimizers[0],
            config=configuration(self.settings),
        )

    def backward(self, last: bool, *arguments: Any) -> None:
        # ZeRO pairs the processes' gradients by their order of arrival. Made first, this is derived last, so all
        # arrive in one order, whichever weights a micro-batch has used.
        zero = torch.stack([parameter.flatten()[:0].sum() for parameter in self.parameters]).sum()
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(self.engine(*arguments) + zero)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def gradient_norms(self, parameters: Sequence[Any]) -> Tensor:
        """From this process's fragments: asking for whole gradients would reduce them all a second time."""
        if len(parameters) != len(self.parameters):
            raise UserError(_ONE_FIXED_OPTIMIZER)
        squares = torch.zeros(len(parameters), device=self.world.device)
        for index, parameter in enumerate(parameters):
            if (own := parameter._hp_mapping) is not None:
                gradient, at = own.get_lp_grad_fragment(parameter._index_in_param_group), own.lp_fragment_address
                is_whole = gradient.numel() == parameter.numel()
                squares[index] = gradient.flatten().narrow(0, at.start if is_whole else 0, at.numel).norm().square()
        dist.all_reduce(squares)
        if not squares.isfinite().all():  # ZeRO offers no way to drop the gradients that it has partitioned
            raise UserError("A gradient is not finite, and deepspeed cannot skip a step. Lower optimizer.lr.")
        return squares.sqrt()

    def step(self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], factor: float) -> None:
        self.engine.step()  # clips by itself

    def optimizer_state(self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> Any:
        from deepspeed.utils import safe_get_full_optimizer_state

        def state(parameter: Tensor, key: str, value: Any) -> Any:
            fetch = functools.partial(safe_get_full_optimizer_state, parameter, key)
            return Lazy(parameter, fetch, device=parameter.device) if getattr(value, "ndim", 0) else value

        # Every flat partition has the same keys: counters as scalars, the rest sliced.
        keys: dict[str, Any] = next(iter(optimizer.state.values()), {})
        if not keys:
            return {}
        self._link_state()
        return {name: {key: state(p, key, value) for key, value in keys.items()} for name, p in parameters.items()}

    def load_optimizer_state(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor], stored: Any
    ) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        keys: dict[str, Any] = next(iter(stored.values()), {})
        if not keys:
            return
        sliced = [key for key, value in keys.items() if getattr(value, "ndim", 0)]
        for flat in (flat for group in optimizer.param_groups for flat in group["params"]):
            counters = {key: value.clone().to(flat.device) for key, value in keys.items() if key not in sliced}
            optimizer.state[flat] = counters | {key: torch.zeros_like(flat) for key in sliced}
        self._link_state()
        for name, state in stored.items():
            for key in sliced:
                safe_set_full_optimizer_state(parameters[name], state[key].to(self.world.device, copy=True), key)

    def _link_state(self) -> None:
        """DeepSpeed links its fragments to the state after the first group's first step, when only that has any."""
        self.engine.optimizer._hp_optimizer_states_linked = False
        self.engine.optimizer._lazy_init_hp_params_optimizer_state()
