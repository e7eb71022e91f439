"""torch's Muon and AdamW as one optimizer, with one state to save and one list of learning rates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from graftwork import UserError


class MuonWithAdamW(torch.optim.Optimizer):
    """Each parameter group has a flag `muon`, which chooses its optimizer, and holds that optimizer's options.

    torch's optimizers are created again in each step and use this one's state, so `load_state_dict` applies to them.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        for group in groups:
            if not group["muon"]:  # `load_state_dict` looks for `fused` here, to put the step count on the device
                group["fused"] = all(parameter.device.type in ("cpu", "cuda", "mps") for parameter in group["params"])
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group["muon"]:
                    for parameter in group["params"]:
                        self._step_matrix(parameter, group)
                else:
                    adamw = torch.optim.AdamW([dict(group)])
                    adamw.state = self.state
                    adamw.step()
        return loss

    def _step_matrix(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if parameter.ndim < 2:
            raise UserError(
                "optimizer=muon needs whole matrices, and train.strategy=deepspeed flattens them. Use ddp or fsdp."
            )
        if parameter.grad is None:
            return
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        matrix, momentum = _as_matrix(parameter), _as_matrix(state["momentum_buffer"])
        matrix.grad = _as_matrix(parameter.grad)
        options = {key: group[key] for key in ("lr", "weight_decay", "momentum", "nesterov", "ns_steps")}
        # Updates are scaled to the size of AdamW's, so that a task's default learning rate suits both.
        muon = torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **options)
        muon.state[matrix]["momentum_buffer"] = momentum
        muon.step()
        _store(parameter, matrix)
        _store(state["momentum_buffer"], momentum)


def _as_matrix(tensor: Any) -> Tensor:
    """Flatten a convolution kernel to one row per output. Orthogonalising mixes all rows, so shards are gathered."""
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.flatten(1).detach()


def _store(tensor: Any, matrix: Tensor) -> None:
    whole = matrix.reshape(tensor.shape)
    if hasattr(tensor, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
    elif whole.data_ptr() != tensor.data_ptr():  # else it was a view, and is updated already
        tensor.copy_(whole)
