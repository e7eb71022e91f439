import pytest
import torch
from torch import nn

import graftwork
from graftwork import Inference, UserError
from graftwork.builtin.cpu import int8
from graftwork_lora import layers


@pytest.fixture
def inference(monkeypatch):
    if not int8.is_native():  # there, oneDNN's sums of bytes can overflow; torch's plain loop gives the right ones
        monkeypatch.setattr(int8, "is_native", lambda: True)
        monkeypatch.setattr(int8, "_FEW_ROWS", 1000)
    torch.manual_seed(0)
    return Inference("cpu", "int8")


def rounded_product(x, layer):
    balance = layer.weight.norm(dim=0).sqrt()
    x, weight = x * balance, layer.weight / balance
    least, scales = x.amin(-1, keepdim=True), weight.abs().amax(-1, keepdim=True) / 127
    steps = (x.amax(-1, keepdim=True) - least) / 255
    x = ((x - least) / steps).nan_to_num().round() * steps + least
    return nn.functional.linear(x, (weight / scales).round() * scales, layer.bias)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("bias", [True, False])
def test_a_product_is_that_of_the_rounded_rows_whatever_their_neighbours(inference, rows, bias):
    layer, x = inference.place(nn.Linear(128, 256, bias)), torch.randn(2, rows, 128) * torch.rand(2, rows, 1) * 50
    x[1, 0] = 0
    with inference.inferring():
        expected = rounded_product(x, layer)
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
        assert torch.equal(layer(x)[0, 0], layer(x[0, 0]))


def test_a_huge_input_that_the_weights_hardly_heed_costs_little(inference):
    layer, x = nn.Linear(128, 256), torch.randn(40, 128)
    x[:, 7] *= 100
    layer.weight.data[:, 7] /= 100
    expected = layer(x).detach()
    inference.place(layer)
    with inference.inferring():
        assert (layer(x) - expected).norm() / expected.norm() < 0.04  # 0.1 without the balance


def test_an_adapters_update_and_a_small_layer_stay_exact(inference):
    adapted, head, x = layers.adapt(nn.Linear(128, 256), 2, 4, 0), nn.Linear(256, 1), torch.randn(3, 128)
    nn.init.normal_(adapted.lora_B)
    model = inference.place(nn.Sequential(adapted, head))
    with inference.inferring():
        hidden = rounded_product(x, adapted) + x @ adapted.delta().T
        torch.testing.assert_close(model(x), hidden @ head.weight.T + head.bias, atol=1e-4, rtol=1e-4)


def test_without_the_hardware_it_says_so_and_stays_in_fp32(monkeypatch, caplog):
    monkeypatch.setattr(int8, "is_native", lambda: False)
    inference, x = Inference("cpu", "int8"), torch.randn(3, 128)
    layer = inference.place(nn.Linear(128, 256))
    with inference.inferring():
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert "lacks AVX-512 VNNI" in caplog.text


def test_nothing_trains_in_int8():
    with pytest.raises(UserError, match=r"train.precision"):
        graftwork.resolve_settings("tabular", settings=["train.precision=int8"])
