import pytest
import torch
from torch import nn

import graftwork
from graftwork import Inference, UserError
from graftwork_cpu import int8
from graftwork_lora import layers


@pytest.fixture(params=[True, False], ids=["vnni", "avx2"])
def inference(request, monkeypatch):
    if not int8.processor().get("avx512_vnni"):  # there, oneDNN's sums would overflow; torch's plain loop's do not
        monkeypatch.setattr(int8._Bytes, "_few_rows", 1000)
    if not request.param and not int8.is_native():
        pytest.skip("needs AVX2")
    monkeypatch.setattr(int8, "is_native", lambda: True)
    monkeypatch.setattr(int8, "processor", lambda: {"avx512_vnni": request.param})
    torch.manual_seed(0)
    return Inference("cpu", "int8")


def rounded_product(x, layer):
    balance = layer.weight.norm(dim=0).sqrt()
    x, weight = x * balance, layer.weight / balance
    peaks = weight.abs().amax(-1, keepdim=True)
    if not int8.processor()["avx512_vnni"]:
        peaks = peaks.maximum(weight.unfold(1, 2, 2).sum(2).abs().amax(-1, keepdim=True))
    least, scales = x.amin(-1, keepdim=True), peaks / 127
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


@pytest.mark.parametrize("rows", [1, 80])
def test_no_sum_overflows_where_all_codes_are_the_greatest(inference, rows):
    layer, x = nn.Linear(129, 256, bias=False), torch.ones(rows, 129)
    layer.weight.data[:128], layer.weight.data[128:], x[:, 0] = 1, -1, 0
    expected = layer(x).detach()
    inference.place(layer)
    with inference.inferring():
        torch.testing.assert_close(layer(x), expected, rtol=0.01, atol=0)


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
    assert "lacks AVX2" in caplog.text


def test_nothing_trains_in_int8():
    with pytest.raises(UserError, match=r"train.precision"):
        graftwork.resolve_settings("tabular", settings=["train.precision=int8"])
