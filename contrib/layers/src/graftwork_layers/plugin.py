"""The entry point: two new hooks, and what this package offers through them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl
from graftwork_layers import hookspecs

if TYPE_CHECKING:
    import pluggy


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_activations() -> list[Component]:
    own = "graftwork_layers.activations"
    return [
        Component("celu", "ELU with a continuous slope", "torch.nn:CELU"),
        Component("elu", "x, or exp(x) - 1 below zero", "torch.nn:ELU"),
        Component("entmax15", "1.5-entmax over the last axis: between softmax and sparsemax", f"{own}:Entmax15"),
        Component("geglu", "gelu(a) * b of the last axis's halves", f"{own}:GeGLU"),
        Component("gelu", "x times the normal distribution function, exact", "torch.nn:GELU"),
        Component("hardsigmoid", "A piecewise linear sigmoid", "torch.nn:Hardsigmoid"),
        Component("hardswish", "x * hardsigmoid(x)", "torch.nn:Hardswish"),
        Component("identity", "No activation", "torch.nn:Identity"),
        Component("leakyRelu", "x, or 0.01 x below zero", "torch.nn:LeakyReLU"),
        Component("logSigmoid", "log(sigmoid(x))", "torch.nn:LogSigmoid"),
        Component("mish", "x * tanh(softplus(x))", "torch.nn:Mish"),
        Component("prelu", "ReLU with a learned slope below zero", "torch.nn:PReLU"),
        Component("reglu", "relu(a) * b of the last axis's halves", f"{own}:ReGLU"),
        Component("relu", "max(x, 0)", "torch.nn:ReLU"),
        Component("relu6", "ReLU, at most 6", "torch.nn:ReLU6"),
        Component("selu", "ELU, scaled to keep mean and variance", "torch.nn:SELU"),
        Component("sigmoid", "1 / (1 + exp(-x))", "torch.nn:Sigmoid"),
        Component("silu", "x * sigmoid(x)", "torch.nn:SiLU"),
        Component("softmax", "Softmax over the last axis", f"{own}:softmax"),
        Component("softplus", "log(1 + exp(x))", "torch.nn:Softplus"),
        Component("sparsemax", "Like softmax, but it can give exact zeros", f"{own}:Sparsemax"),
        Component("swiglu", "silu(a) * b of the last axis's halves", f"{own}:SwiGLU"),
        Component("swish", "The same as silu", "torch.nn:SiLU"),
        Component("tanh", "The hyperbolic tangent", "torch.nn:Tanh"),
    ]


@hookimpl
def graftwork_initializers() -> list[Component]:
    own = "graftwork_layers.initializers"
    return [
        Component("constant", "One value, `val`", "torch.nn.init:constant_"),
        Component("dirac", "Makes a convolution or a linear layer the identity", f"{own}:dirac"),
        Component("eye", "The identity matrix", "torch.nn.init:eye_"),
        Component("identity", "The same as eye", "torch.nn.init:eye_"),
        Component("kaiming_normal", "Normal, scaled by the fan-in", f"{own}:kaiming_normal"),
        Component("kaiming_uniform", "Uniform, scaled by the fan-in", f"{own}:kaiming_uniform"),
        Component("normal", "Normal, with `mean` 0 and `std` 1", "torch.nn.init:normal_"),
        Component("ones", "All ones", "torch.nn.init:ones_"),
        Component("orthogonal", "A random orthogonal matrix", f"{own}:orthogonal"),
        Component("sparse", "Normal, with the fraction `sparsity` of each column zero", "torch.nn.init:sparse_"),
        Component("uniform", "Uniform, from `a` 0 to `b` 1", "torch.nn.init:uniform_"),
        Component("xavier_normal", "Normal, scaled by fan-in and fan-out", f"{own}:xavier_normal"),
        Component("xavier_uniform", "Uniform, scaled by fan-in and fan-out", f"{own}:xavier_uniform"),
        Component("zeros", "All zeros", "torch.nn.init:zeros_"),
    ]
