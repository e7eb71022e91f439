import copy

import loralib
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from graftwork import UserError
from graftwork.testing import check_adapter
from graftwork_lora.adapter import Lora, LoraSettings


def attach(model, **settings):
    model.requires_grad_(False)
    lora = Lora(LoraSettings(**{"rank": 2, "alpha": 8} | settings))
    lora.attach(model, ["*"])
    return lora


def randomise(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter)


CASES = {
    "linear": (lambda: nn.Linear(6, 4), [3, 5, 6], lambda x, m, d: F.linear(x, m.weight + d, m.bias)),
    "gpt2": (lambda: Conv1D(4, 6), [3, 6], lambda x, m, d: x @ (m.weight + d.T) + m.bias),
    "embedding": (lambda: nn.Embedding(9, 4), None, lambda x, m, d: (m.weight + d.T)[x]),
    "image": (
        lambda: nn.Conv2d(2, 3, (3, 2)),
        [2, 2, 5, 5],
        lambda x, m, d: F.conv2d(x, m.weight + d.view(3, 2, 3, 2), m.bias),
    ),
    "convolution": (
        lambda: nn.Conv1d(6, 4, 3, stride=2, padding=1, groups=2),
        [2, 6, 11],
        lambda x, m, d: F.conv1d(x, m.weight + d.view(4, 3, 3), m.bias, 2, 1, groups=2),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_starts_as_the_identity_follows_the_dense_formula_and_merges(case):
    make, shape, formula = CASES[case]
    model = nn.Sequential(make()).double()
    base, x = copy.deepcopy(model[0]), torch.randn(shape, dtype=torch.float64) if shape else torch.tensor([1, 8, 1])
    lora = attach(model)
    assert torch.equal(model(x), base(x))

    randomise(model)
    expected = formula(x, base, (8 / 2) * model[0].lora_B @ model[0].lora_A)
    torch.testing.assert_close(model(x), expected)
    lora.merge(model)
    assert type(model[0]) is type(base)
    assert model[0].state_dict().keys() == base.state_dict().keys()
    torch.testing.assert_close(model(x), expected)


def test_the_linear_forward_equals_loralibs_own():
    model = nn.Sequential(nn.Linear(6, 4))
    attach(model)
    randomise(model)
    x = torch.randn(3, 6)
    torch.testing.assert_close(model(x), loralib.Linear.forward(model[0], x))


def test_switching_modes_changes_no_weight():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)).bfloat16()
    attach(model)
    randomise(model)
    before = copy.deepcopy(model.state_dict())
    for mode in (False, True, False):
        model.train(mode)
        assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_a_tie_is_kept_and_parted_only_by_merging():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    lora = attach(model, targets=["0"])
    assert model[0].weight is model[1].weight
    randomise(model)
    logits = model(torch.arange(9))
    lora.merge(model)
    torch.testing.assert_close(model(torch.arange(9)), logits)


@pytest.mark.parametrize(("bias", "trained"), [("none", []), ("lora_only", ["0.bias"]), ("all", ["0.bias", "1.bias"])])
def test_which_biases_train(bias, trained):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.LayerNorm(2))
    attach(model, bias=bias)
    assert {n for n, p in model.named_parameters() if p.requires_grad} == {"0.lora_A", "0.lora_B", *trained}


@pytest.mark.parametrize("layer", [lambda: nn.Linear(8, 8), lambda: nn.Conv1d(8, 8, 3)])
def test_dropout_touches_the_update_alone(layer):
    model, x = nn.Sequential(layer()), torch.randn(2, 8, 8)
    plain = model(x)
    attach(model, dropout=0.5)
    torch.testing.assert_close(model(x), plain)
    randomise(model)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_a_target_of_another_kind_is_named_as_that():
    with pytest.raises(UserError, match=r'(?s)"1" is a LayerNorm.*can take: 0\.'):
        attach(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), targets=["1"])


def test_one_unmatched_target_is_an_error_that_lists_the_layers():
    model = nn.ModuleDict({"q_proj": nn.Linear(2, 2), "k_proj": nn.Linear(2, 2)})
    with pytest.raises(UserError, match=r'(?s)"q_prj" matches no layer.*q_proj, k_proj'):
        attach(model, targets=["k_proj", "q_prj"])


@pytest.mark.parametrize("settings", [{}, {"dropout": 0.1, "rank": 2}])
def test_it_keeps_the_contract(settings):
    check_adapter("lora", settings)
