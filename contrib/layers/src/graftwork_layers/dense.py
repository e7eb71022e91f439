"""A linear layer with named initializers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graftwork_layers.initializers import Initializer, initialize
from graftwork_layers.layer import Layer


class Dense(Layer):
    """A linear layer with named initializers: [..., inputs] -> [..., outputs], or [...] if there is one output."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        weight_initializer: Initializer = "xavier_uniform",
        bias_initializer: Initializer = "zeros",
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.linear = nn.Linear(inputs, outputs, bias)  # a child, so that adapters can replace it
        initialize(self.linear.weight, weight_initializer)
        if bias:
            initialize(self.linear.bias, bias_initializer)

    @property
    def input_shape(self) -> tuple[int]:
        return (self.inputs,)

    @property
    def input_dtype(self) -> torch.dtype:
        return self.linear.weight.dtype

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.linear(inputs)
        return outputs.squeeze(-1)
