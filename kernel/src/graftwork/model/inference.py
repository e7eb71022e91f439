"""A device and a precision in which to run a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from graftwork.contracts.device import Device
from graftwork.contracts.weights import place
from graftwork.errors import UserError
from graftwork.model.job import choose_device
from graftwork.registry import get_registry

Model = TypeVar("Model", bound=nn.Module)


def model_loaded(model: Model) -> Model:
    """Tell plugins of a model that predictions use, so that `serve` can pause a long call between its modules."""
    get_registry().hook.graftwork_model_loaded(model=model)
    return model


class Inference:
    """Runs a model that does not come from a graftwork run, such as a pretrained teacher.

    `device` and `precision` are as for `graftwork.load`. In a task, pass `self.device`, which is this process's own.
    The precision `auto` is fp32 on a CPU, and elsewhere the device's usual one.
    """

    def __init__(self, device: str | torch.device | Device = "auto", precision: str = "auto") -> None:
        self._device = device if isinstance(device, Device) else choose_device(device)
        self.device: torch.device = self._device.torch_device(0)
        if precision == "auto":
            precision = "fp32" if self.device.type == "cpu" else self._device.precisions()[0]
        self.precision = precision
        if self.precision not in (offered := self._device.inference_precisions()):
            hint = get_registry().hint("graftwork-cpu") if precision == "int8" else ""
            raise UserError(f"precision {precision}: choose from {', '.join(offered)}.{hint}")

    def place(self, model: Model) -> Model:
        """Move the model to the device, in eval mode and with the device's faster layers."""
        with self._device.session(0, 1, self.precision):
            self._device.tune(place(model.eval(), self.device))
        return model_loaded(model)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """A context that sets up the device, the precision and `no_grad`, like `Run.inferring`."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
        with self._device.session(0, 1, self.precision), torch.no_grad(), autocast:
            yield
