import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from graftwork import Packing, UserError, attention, pack, packing
from graftwork.cpu import dropout, products


def masked_attention(q, k, v, lengths, causal):
    """All rows at once under a block mask: the formula, with none of the packed code."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    allowed = torch.block_diag(*(torch.ones(n, n) for n in lengths)).to(q.device)
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5
    weights = scores.masked_fill((allowed.tril() if causal else allowed) == 0, -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v)


def inputs(rows, key_heads, **options):
    torch.manual_seed(0)
    return [torch.randn(rows, heads, 16, requires_grad=True, **options) for heads in (2, key_heads, key_heads)]


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(any),
    st.booleans(),
    st.sampled_from([1, 2]),
    st.sampled_from([0, 1e-9]),
)
def test_packed_attention_equals_masked_attention(lengths, causal, key_heads, dropout):
    qkv = inputs(sum(lengths), key_heads, dtype=torch.float64)
    ours, theirs = (
        attention(*qkv, Packing(lengths), causal=causal, dropout=dropout),
        masked_attention(*qkv, lengths, causal),
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), qkv) for result in (ours, theirs)))


def test_dropped_attention_survives_large_scores():
    q, k, v = inputs(9, 2)
    ours, theirs = attention(30 * q, k, v, Packing([9]), dropout=1e-9), masked_attention(30 * q, k, v, [9], False)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_dropped_attention_has_the_right_gradient_and_mean():
    def dropped(*qkv):
        torch.manual_seed(1)
        return attention(*qkv, Packing([3, 2]), causal=True, dropout=0.4)

    assert torch.autograd.gradcheck(dropped, inputs(5, 1, dtype=torch.float64), fast_mode=True)
    ones = torch.ones(400, 8, 1)
    attended = attention(ones, ones, ones, Packing([4] * 100), dropout=0.25)
    assert (attended.mean(), attended.var()) == pytest.approx((1, 0.25 / 0.75 / 4), rel=0.08)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_packed_attention_on_cuda(causal, dtype):
    lengths, qkv = [5, 1, 30], inputs(36, 1, device="cuda", dtype=dtype)
    ours, theirs = attention(*qkv, Packing(lengths, "cuda"), causal=causal), masked_attention(*qkv, lengths, causal)
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.sum(), qkv) for result in (ours, theirs)), atol=3e-2, rtol=3e-2
    )


def test_a_broken_flash_attn_is_said_once_and_an_error_only_if_demanded(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    packing.flash_kernel.cache_clear()
    assert (packing.flash_kernel(), packing.flash_kernel()) == (None, None)
    assert capsys.readouterr().err.count("flash-attn does not work here") == 1
    packing.flash_kernel.cache_clear()
    monkeypatch.setenv("GRAFTWORK_FLASH", "1")
    with pytest.raises(UserError, match="GRAFTWORK_FLASH=1"):
        packing.flash_kernel()


def test_packing_knows_each_rows_place():
    rows, where = pack([torch.tensor([1.0, 3.0]), torch.tensor([]), torch.tensor([5.0])])
    assert (where.offsets.tolist(), where.sequence.tolist(), where.positions.tolist()) == (
        [0, 2, 2, 3],
        [0, 0, 2],
        [0, 1, 0],
    )
    assert (where.sum(rows).tolist(), where.mean(rows).tolist()) == ([4, 0, 5], [2, 0, 5])


def test_byte_dropout_drops_its_share_and_keeps_the_mean():
    dropout.swap_dropout(model := nn.Sequential(nn.Dropout(0.1)))
    ones = torch.ones(300, 333, requires_grad=True)
    (dropped := model(ones)).sum().backward()
    assert isinstance(model[0], dropout.ByteDropout)
    assert ((dropped == 0).float().mean().item(), dropped.mean().item()) == pytest.approx((0.1, 1), abs=0.004)
    assert torch.equal(ones.grad, dropped)
    assert model.eval()(ones) is ones


@pytest.mark.parametrize(
    ("shape", "widened"), [((450, 288, 96), True), ((1, 576, 576), False), ((1900, 384, 384), False)]
)
def test_native_bf16_is_kept_for_large_products_and_for_generation(shape, widened, monkeypatch):
    monkeypatch.setattr(products, "native_bf16", lambda: True)
    left, right = torch.empty(shape[:2], dtype=torch.bfloat16), torch.empty(shape[1:], dtype=torch.bfloat16)
    assert products._suits_widening(left, right) == widened


def products_and_gradients(dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(24, 40).to(dtype), torch.randn(3, 7, 24).to(dtype).requires_grad_()
    y = layer(x)
    y = torch.addmm(y[0, 0, :7], (y @ y.mT).flatten(0, 1), x[0, :, :7], alpha=0.5)
    written = torch.addmm(layer.bias.data, x.data[0], layer.weight.data.T, out=x.new_empty(0))
    return y, written, torch.autograd.grad(y.sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("native", [False, True])
def test_widened_products_equal_torchs_own(native, monkeypatch):
    plain = products_and_gradients(torch.bfloat16)
    monkeypatch.setattr(products, "native_bf16", lambda: native)
    with products.faster_products("bf16"), torch.profiler.profile() as profile:
        torch.testing.assert_close(products_and_gradients(torch.bfloat16), plain, atol=0.2, rtol=0.02)
    assert any(event.name == "aten::mm" and event.cpu_parent.name == "aten::mm" for event in profile.events())


@pytest.mark.skipif(products.processor().get("amx_bf16", False), reason="with AMX, oneDNN is never chosen")
def test_onednn_keeps_all_of_fp32_and_ends_with_the_session(monkeypatch):
    calls, onednn, before = [], products._through_onednn, torch.backends.mkldnn.matmul.fp32_precision
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_SMALL", 1)
    monkeypatch.setattr(products, "_FEW_ROWS", 1)
    monkeypatch.setattr(products, "_through_onednn", lambda: calls.append(1) or onednn())
    exact = products_and_gradients(torch.float64)
    with products.faster_products("fp32"):  # rounding to bf16 would be a thousand times further off
        torch.testing.assert_close(
            products_and_gradients(torch.float32), exact, atol=1e-4, rtol=1e-5, check_dtype=False
        )
    inside = len(calls)
    products_and_gradients(torch.float32)
    assert len(calls) == inside >= 2
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_onednn_that_rounds_is_not_used(monkeypatch):
    monkeypatch.setattr(products, "_through_onednn", lambda: torch.autocast("cpu", torch.bfloat16))
    assert not products._onednn_is_exact()
