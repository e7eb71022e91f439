"""Joined projections, and when an adapter is merged into them."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from graftwork_hf import join_layers, joined
from graftwork_lora.layers import adapt
from graftwork_scale.storage import Bf16, Nf4


def projections(update, storage=None):
    torch.manual_seed(0)
    owner = nn.ModuleDict({name: nn.Linear(256, size).bfloat16().float() for name, size in (("q", 64), ("k", 32))})
    owner["q"] = adapt(owner.requires_grad_(False)["q"], 4, 8, 0)
    nn.init.normal_(owner["q"].lora_B, std=update)
    if storage:
        storage().compress(owner, [], torch.device("cpu"))
    return owner.eval()


@pytest.mark.parametrize(
    ("precision", "storage", "update", "is_merged"),
    [
        ("fp32", None, 1e-4, True),
        ("bf16", Bf16, 1e-1, True),
        ("bf16", Bf16, 1e-4, False),  # rounding would lose the update
        ("bf16", Nf4, 1e-1, False),
        ("fp32", Bf16, 1e-1, False),  # it would double the memory
    ],
)
def test_an_adapter_is_merged_only_where_its_effect_survives(precision, storage, update, is_merged):
    owner, inputs = projections(update, storage), torch.randn(5, 256)
    expected = torch.cat([layer(inputs) for layer in owner.values()], 1)
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bf16"):
        join_layers(owner, "q", "k")
        together, apart = joined(*owner.values())(inputs), torch.cat([layer(inputs) for layer in owner.values()], 1)
    assert hasattr(owner["q"], "lora_A") != is_merged
    for found in (together, apart):
        torch.testing.assert_close(found.float(), expected, rtol=0, atol=0.04 if precision == "bf16" else 1e-5)
    if is_merged:
        assert len({layer.weight.untyped_storage().data_ptr() for layer in owner.values()}) == 1


@pytest.mark.parametrize("biases", [(True, False, True), (False, True, False)])
@torch.no_grad()
def test_layers_with_and_without_a_bias_are_joined(biases):
    owner = nn.ModuleDict({name: nn.Linear(8, 4, bias) for name, bias in zip("qkv", biases, strict=True)})
    inputs = torch.randn(5, 8)
    expected = torch.cat([layer(inputs) for layer in owner.values()], 1)
    torch.testing.assert_close(joined(*owner.values(), first=5)(inputs), expected[:, 5:])
    join_layers(owner, *"qkv")
    assert len({layer.weight.untyped_storage().data_ptr() for layer in owner.values()}) == 1
    torch.testing.assert_close(joined(*owner.values())(inputs), expected)


@pytest.mark.parametrize("is_hooked_first", [True, False])
@torch.no_grad()
def test_a_hook_on_a_layer_is_still_called(is_hooked_first):
    owner, calls = nn.ModuleDict({"q": nn.Linear(8, 4), "k": nn.Linear(8, 4)}), []
    if not is_hooked_first:
        join_layers(owner, "q", "k")
    owner["k"].register_forward_hook(lambda _, inputs, output: calls.append(len(output)))
    if is_hooked_first:
        join_layers(owner, "q", "k")
    joined(*owner.values())(torch.randn(5, 8))
    assert calls == [5]


@pytest.mark.gpu
def test_a_token_of_a_16_layer_llama_takes_few_operations_and_waits(tmp_path, monkeypatch):
    if "pretend_cuda.active" not in sys.modules:
        pytest.skip("the pretend device does the counting")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import device_operations

    import graftwork

    operations, waits = device_operations.for_each_token(graftwork.load(device_operations.train(tmp_path)))
    assert 100 < operations <= 400
    assert 0 < waits <= 1 / 8
