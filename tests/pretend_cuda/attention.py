"""CUDA's attention kernels, by the formula."""

import math

import torch
import torch.nn.functional as F
from pretend_cuda.tensors import gpu_generator

of_cpu = F.scaled_dot_product_attention


def weights(query, key, allowed, causal, scale):
    """[..., H, L, D], [..., G, S, D] -> [..., H, L, S]"""
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -1e30) if allowed.dtype == torch.bool else scores + allowed
    return scores.softmax(-1)


def scaled_dot_product(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if not query.is_cuda:
        return of_cpu(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    assert enable_gqa or key.shape[-3] in (1, query.shape[-3])
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    assert torch.is_autocast_enabled("cuda") or query.dtype == key.dtype == value.dtype
    assert attn_mask is None or torch.is_autocast_enabled("cuda") or attn_mask.dtype in (torch.bool, dtype)
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability()[0] >= 8 and attn_mask is None
    if key.shape[-3] != query.shape[-3] and not has_flash and query.shape[-2] > 32:
        raise RuntimeError("only the flash and math kernels take grouped heads, and math needs quadratic memory")
    with torch.autocast("cuda", enabled=False):
        query, key, value = (x.to(dtype).float() for x in (query, key, value))
        shares = F.dropout(weights(query, key, attn_mask, is_causal, scale), dropout_p)
        return (shares @ value.repeat_interleave(query.shape[-3] // key.shape[-3], -3)).to(dtype)


def _packed(query, key, value, offsets, dropout, causal, scale, seed, window):
    """In fp32 and by head: the shares, dropout's factors, and the values of each query head."""
    query, key, value = (x.transpose(0, 1).float() for x in (query, key, value))
    sequence = torch.repeat_interleave(offsets.diff().long())
    allowed, ahead = sequence[:, None] == sequence, torch.arange(len(sequence)) - torch.arange(len(sequence))[:, None]
    if window.get("window_size_left") is not None:
        allowed &= (-window["window_size_left"] <= ahead) & (ahead <= window["window_size_right"])
    shares = weights(query, key, allowed, causal, scale)
    kept = torch.rand(shares.shape, generator=torch.Generator().manual_seed(int(seed[0]))) >= dropout
    return shares, kept / (1 - dropout), value.repeat_interleave(len(query) // len(key), 0)


def flash_forward(query, key, value, offsets, _, longest, __, dropout, causal, debug, *, scale=None, **window):
    assert torch.cuda.get_device_capability()[0] >= 8, "FlashAttention only supports Ampere GPUs or newer"
    assert query.dtype == key.dtype == value.dtype != torch.float32 and offsets.dtype == torch.int32
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1 and query.shape[-1] % 8 == 0
    assert len(offsets) <= 65_536 and longest >= offsets.diff().max() and offsets[-1] == len(query)
    with gpu_generator():
        seed = torch.randint(2**31, (2,)) if dropout else torch.zeros(2, dtype=torch.int64)
    shares, kept, values = _packed(query, key, value, offsets, dropout, causal, scale, seed, window)
    attended = (shares * kept @ values).transpose(0, 1).to(query.dtype).contiguous()
    return attended, torch.zeros(query.shape[1], len(query)), seed, torch.zeros(0), torch.zeros(0)


def flash_backward(gradient, query, key, value, *rest, scale=None, **window):
    _, _, offsets, _, _, _, dropout, causal, seed, _ = rest
    shares, kept, values = _packed(query, key, value, offsets, dropout, causal, scale, seed, window)
    gradient, queries, keys = (x.transpose(0, 1).float() for x in (gradient, query, key))
    of_shares = gradient @ values.mT * kept
    of_scores = shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True)) * (scale or query.shape[-1] ** -0.5)
    of_query = of_scores @ keys.repeat_interleave(len(queries) // len(keys), 0)
    of_key, of_value = (
        x.unflatten(0, (len(keys), -1)).sum(1) for x in (of_scores.mT @ queries, (shares * kept).mT @ gradient)
    )
    return tuple(x.transpose(0, 1).to(query.dtype).contiguous() for x in (of_query, of_key, of_value))


def efficient_forward(
    query, key, value, bias, offsets, _, longest, __, dropout, causal, with_sums=False, *, scale=None
):
    assert len(query) == 1 and query.shape == key.shape == value.shape and offsets.dtype == torch.int32
    assert query.dtype == key.dtype == value.dtype and (
        query.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] >= 8
    )
    assert bias is None and not dropout and longest >= offsets.diff().max()
    seed = torch.zeros((), dtype=torch.int64)
    shares, _, values = _packed(query[0], key[0], value[0], offsets, 0, causal, scale, [0], {})
    attended = (shares @ values).transpose(0, 1).to(query.dtype).contiguous()[None]
    return attended, torch.zeros(int(with_sums)), seed, seed.clone(), longest, longest


def efficient_backward(gradient, query, key, value, *rest, scale=None, **unused):
    _, _, offsets, _, _, _, sums, _, _, _, causal, _ = rest
    assert sums.numel(), "the forward pass did not compute the logsumexp"
    rest = None, None, offsets, None, None, None, 0, causal, [0], None
    return *(x[None] for x in flash_backward(gradient[0], query[0], key[0], value[0], *rest, scale=scale)), None
