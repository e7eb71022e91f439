import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from graftwork import UserError
from graftwork_layers import activation

FORMULAS = {
    "elu": lambda x: torch.where(x > 0, x, x.expm1()),
    "celu": lambda x: torch.where(x > 0, x, x.expm1()),
    "selu": lambda x: 1.0507009873554805 * torch.where(x > 0, x, 1.6732632423543772 * x.expm1()),
    "leakyRelu": lambda x: torch.where(x > 0, x, 0.01 * x),
    "prelu": lambda x: torch.where(x > 0, x, 0.25 * x),
    "logSigmoid": lambda x: -(-x).exp().log1p(),
    "relu": lambda x: x.clamp(min=0),
    "relu6": lambda x: x.clamp(0, 6),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": lambda x: x.sinh() / x.cosh(),
    "softmax": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "silu": lambda x: x / (1 + (-x).exp()),
    "swish": lambda x: x / (1 + (-x).exp()),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "hardsigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "hardswish": lambda x: x * (x / 6 + 0.5).clamp(0, 1),
    "softplus": lambda x: x.exp().log1p(),
    "swiglu": lambda x: FORMULAS["silu"](x[..., :3]) * x[..., 3:],
    "geglu": lambda x: FORMULAS["gelu"](x[..., :3]) * x[..., 3:],
    "reglu": lambda x: FORMULAS["relu"](x[..., :3]) * x[..., 3:],
    "sparsemax": lambda x: by_bisection(x, power=1),
    "entmax15": lambda x: by_bisection(x / 2, power=2),
    "identity": lambda x: x,
    None: lambda x: x,
}


def by_bisection(scores, power):
    high = scores.amax(-1, keepdim=True)
    low = high - 1
    for _ in range(60):
        middle = (low + high) / 2
        too_much = (F.relu(scores - middle) ** power).sum(-1, keepdim=True) > 1
        low, high = torch.where(too_much, middle, low), torch.where(too_much, high, middle)
    return F.relu(scores - low) ** power


def scores(scale):
    return scale * torch.randn(2, 3, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMULAS)
def test_each_activation_equals_its_formula(name):
    for inputs in (scores(0.5), scores(4)):
        assert_close(activation(name).double()(inputs), FORMULAS[name](inputs))


def test_known_values():
    assert_close(activation("sparsemax")(torch.tensor([1, 0.5, -1])), torch.tensor([0.75, 0.25, 0]))
    assert_close(activation("entmax15")(torch.tensor([2.6, 2.2, 0])), torch.tensor([0.64, 0.36, 0]))


@pytest.mark.parametrize("name", ["swiglu", "geglu", "reglu", "sparsemax", "entmax15"])
def test_gradients_equal_finite_differences(name):
    inputs = scores(1)[0].requires_grad_()
    assert torch.autograd.gradcheck(activation(name), inputs)
    assert torch.autograd.gradgradcheck(activation(name), inputs)


@pytest.mark.parametrize("name", ["sparsemax", "entmax15"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_maps_take_masks_ties_and_large_scores(name, dtype):
    inputs = torch.tensor([[1e4, 1e4, -math.inf], [0, -math.inf, -math.inf]], dtype=dtype, requires_grad=True)
    outputs = activation(name)(inputs)
    assert_close(outputs, torch.tensor([[0.5, 0.5, 0], [1, 0, 0]], dtype=dtype))
    outputs[:, 0].sum().backward()
    assert inputs.grad.isfinite().all()


def test_mistakes_are_named():
    with pytest.raises(UserError, match='Did you mean "leakyRelu"'):
        activation("leaky_relu")
    with pytest.raises(ValueError, match="width 3 is odd"):
        activation("swiglu")(torch.ones(2, 3))


def test_each_call_makes_a_new_module():
    assert activation("prelu").weight is not activation("prelu").weight


def test_the_entry_points_import_no_torch():
    code = "import sys, graftwork_layers.plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
