"""A device and a precision, for using a model that is no run's: a pretrained teacher, an encoder from a hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from graftwork.contracts.weights import place
from graftwork.errors import UserError
from graftwork.model.job import choose_device

Model = TypeVar("Model", bound=nn.Module)


class Inference:
    """`device` and `precision` are as for `graftwork.load`, and `auto` precision is fp32."""

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        self._device = choose_device(device)
        self.device: torch.device = self._device.torch_device(0)
        self.precision = "fp32" if precision == "auto" else precision
        if self.precision not in (offered := self._device.inference_precisions()):
            raise UserError(f"precision {precision}: choose from {', '.join(offered)}.")

    def place(self, model: Model) -> Model:
        """On the device, in eval mode, and with the device's faster layers."""
        with self._device.session(0, 1, self.precision):
            self._device.tune(place(model.eval(), self.device))
        return model

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """The device's set-up, precision and `no_grad`, as `Run.inferring`."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
        with self._device.session(0, 1, self.precision), torch.no_grad(), autocast:
            yield
