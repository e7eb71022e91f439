import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from graftwork import Packing, UserError, attention, pack
from graftwork.builtin.cuda_attention import flash_kernel
from graftwork_cpu import dropout, products


def masked_attention(q, k, v, lengths, causal, window=None):
    """All rows at once under a block mask: the formula, with none of the packed code."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    allowed = torch.block_diag(*(torch.ones(n, n) for n in lengths)).to(q.device)
    if window:
        places = torch.arange(len(q), device=q.device)
        allowed = allowed * ((places - places[:, None]).abs() < window)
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
    st.sampled_from([None, 1, 3]),
)
def test_packed_attention_equals_masked_attention(lengths, causal, key_heads, dropout, window):
    qkv = inputs(sum(lengths), key_heads, dtype=torch.float64)
    ours, theirs = (
        attention(*qkv, Packing(lengths), causal=causal, dropout=dropout, window=window),
        masked_attention(*qkv, lengths, causal, window),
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
@pytest.mark.parametrize(("lengths", "window"), [([5, 1, 30], None), ([40, 40], None), ([5, 1, 30], 4)])
@pytest.mark.parametrize("as_a_t4", [False, True])
def test_packed_attention_on_cuda(causal, dtype, lengths, window, as_a_t4, monkeypatch, capsys):
    if as_a_t4:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    qkv = inputs(sum(lengths), 1, device="cuda", dtype=dtype)
    ours = attention(*qkv, Packing(lengths, "cuda"), causal=causal, window=window)
    theirs = masked_attention(*qkv, lengths, causal, window)
    assert "one sequence at a time" not in capsys.readouterr().err
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.sum(), qkv) for result in (ours, theirs)), atol=3e-2, rtol=3e-2
    )


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_compiled_attention_is_one_graph_for_all_lengths_with_the_right_gradients(dropout):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    compilations = []
    for lengths in ([4, 3], [9], [1, 2, 8]):
        qkv = inputs(sum(lengths), 1, dtype=torch.float64)

        def attend(*qkv, lengths=lengths):
            torch.manual_seed(0)
            return compiled(*qkv, Packing(lengths), causal=True, dropout=dropout)

        assert torch.allclose(attend(*qkv), masked_attention(*qkv, lengths, True)) == (not dropout)
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[-1]
    # Against finite differences, so backward has drawn the mask of forward.
    directions = [torch.randn_like(x) for x in qkv]
    gradients = torch.autograd.grad(attend(*qkv).square().sum(), qkv)
    ends = [attend(*(x + h * d for x, d in zip(qkv, directions, strict=True))).square().sum() for h in (1e-6, -1e-6)]
    slope = sum((gradient * d).sum() for gradient, d in zip(gradients, directions, strict=True))
    torch.testing.assert_close(slope, (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=0)


def test_a_broken_flash_attn_is_said_once_and_an_error_only_if_demanded(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    flash_kernel.cache_clear()
    assert (flash_kernel(), flash_kernel()) == (None, None)
    assert capsys.readouterr().err.count("flash-attn does not work here") == 1
    flash_kernel.cache_clear()
    monkeypatch.setenv("GRAFTWORK_FLASH", "1")
    with pytest.raises(UserError, match="GRAFTWORK_FLASH=1"):
        flash_kernel()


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
    assert products._suits_widening(torch.bfloat16, shape[0], torch.empty(shape[1:])) == widened


def outputs_and_gradients(swapped, dtype=torch.float32, autocast=False):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 8, bias=False)), torch.randn(3, 7, 24)
    if swapped:
        products.swap_linear(model)
    x = x.to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = model.to(dtype)(x)
    gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()], retain_graph=True)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)  # as for a gradient penalty
    return y, gradients, torch.autograd.grad(slope.square().sum(), model[0].weight)


@pytest.mark.parametrize("native", [False, True])
def test_widened_products_equal_torchs_own(native, monkeypatch):
    widths, multiply = [], products._multiply
    monkeypatch.setattr(products, "native_bf16", lambda: native)
    monkeypatch.setattr(products, "_FEW_ROWS", 1)
    monkeypatch.setattr(products, "_multiply", lambda left, *rest: widths.append(left.dtype) or multiply(left, *rest))
    ours, theirs = (outputs_and_gradients(swapped, autocast=True) for swapped in (True, False))
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.02)
    assert widths.count(torch.float32) == widths.count(torch.bfloat16) >= 6


def test_onednn_keeps_all_of_fp32_and_serves_only_the_swapped_layers(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_SMALL", 1)
    monkeypatch.setattr(products, "_FEW_ROWS", 1)
    exact, calls = outputs_and_gradients(False, torch.float64), []
    for swapped in (True, False):
        with torch.profiler.profile() as profile:  # rounding to bf16 would be a thousand times further off
            torch.testing.assert_close(outputs_and_gradients(swapped), exact, atol=1e-4, rtol=1e-5, check_dtype=False)
        calls.append(sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()))
    assert calls[0] >= 6 and calls[1] == 0
