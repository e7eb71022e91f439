"""Matcha-TTS the usual way: convolutions on padded [B, C, T] batches, under the original's weight names.

It shares no layer with the plugin, so it is both the tests' second opinion and the benchmark's peer.
With `leaks`, padding enters the decoder's norms and attention, as it does in the original.
"""

import math
import zlib

import numpy as np
import torch
import torch.nn.functional as F

from graftwork import Packing
from graftwork_matcha.alignment import search_durations


def shapes(speakers=0, width=192, inner=768, layers=6, duration=256, decoder=256, attended=128, bins=80):
    found, voice = {"encoder.emb.weight": (178, width)}, 64 if speakers else 0

    def layer(name, *shape, parts=("weight", "bias")):
        found.update({f"{name}.{part}": shape if part == parts[0] else shape[:1] for part in parts})

    def unit(name, inputs):
        layer(f"{name}.block.0", decoder, inputs, 3)
        layer(f"{name}.block.1", decoder)

    own = ("gamma", "beta")
    for i in range(3):
        layer(f"encoder.prenet.conv_layers.{i}", width, width, 5)
        layer(f"encoder.prenet.norm_layers.{i}", width, parts=own)
    layer("encoder.prenet.proj", width, width, 1)
    if speakers:
        found["spk_emb.weight"] = (speakers, voice)
    width += voice
    for i in range(layers):
        for letter in "qkvo":
            layer(f"encoder.encoder.attn_layers.{i}.conv_{letter}", width, width, 1)
        layer(f"encoder.encoder.ffn_layers.{i}.conv_1", inner, width, 3)
        layer(f"encoder.encoder.ffn_layers.{i}.conv_2", width, inner, 3)
        for n in (1, 2):
            layer(f"encoder.encoder.norm_layers_{n}.{i}", width, parts=own)
    layer("encoder.proj_m", bins, width, 1)
    for n, inputs in ((1, width), (2, duration)):
        layer(f"encoder.proj_w.conv_{n}", duration, inputs, 3)
        layer(f"encoder.proj_w.norm_{n}", duration, parts=own)
    layer("encoder.proj_w.proj", 1, duration, 1)

    root, first = "decoder.estimator", 2 * bins + voice
    layer(f"{root}.time_mlp.linear_1", 4 * decoder, first)
    layer(f"{root}.time_mlp.linear_2", 4 * decoder, 4 * decoder)
    for kind, widths in {"down": (first, decoder), "mid": (decoder,) * 2, "up": (2 * decoder,) * 2}.items():
        for i, inputs in enumerate(widths):
            stage = f"{root}.{kind}_blocks.{i}"
            unit(f"{stage}.0.block1", inputs)
            unit(f"{stage}.0.block2", decoder)
            layer(f"{stage}.0.mlp.1", decoder, 4 * decoder)
            layer(f"{stage}.0.res_conv", decoder, inputs, 1)
            layer(f"{stage}.1.0.norm1", decoder)
            layer(f"{stage}.1.0.norm3", decoder)
            for letter in "qkv":
                layer(f"{stage}.1.0.attn1.to_{letter}", attended, decoder, parts=["weight"])
            layer(f"{stage}.1.0.attn1.to_out.0", decoder, attended)
            layer(f"{stage}.1.0.ff.net.0.proj", 4 * decoder, decoder)
            layer(f"{stage}.1.0.ff.net.0", 4 * decoder, parts=("alpha", "beta"))
            layer(f"{stage}.1.0.ff.net.2", decoder, 4 * decoder)
            if kind != "mid":
                layer(f"{stage}.2{'' if i else '.conv'}", decoder, decoder, 4 if (kind, i) == ("up", 0) else 3)
    unit(f"{root}.final_block", decoder)
    layer(f"{root}.final_proj", bins, decoder, 1)
    return found


def seeded(name, *shape):
    draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(draws.astype(np.float32))


def seeded_weights(**sizes):
    """The weights with which the parity vectors were measured."""
    weights = {}
    for name, shape in shapes(**sizes).items():
        draws = seeded(name, *shape)
        offset = name.endswith(("weight", "gamma"))
        weights[name] = draws / math.sqrt(draws[0].numel()) if draws.ndim > 1 else 0.1 * draws + offset
    return weights


def pad(rows, multiple=1):
    """Clips [T, …] -> [B, …, T] and a mask [B, 1, T]."""
    longest = -(-max(map(len, rows)) // multiple) * multiple
    padded = torch.stack([F.pad(row.movedim(0, -1), (0, longest - len(row))) for row in rows])
    return padded, (torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None, None]).float()


class Padded:
    def __init__(self, weights, leaks=False, heads=2, dropout=0.0, drop=F.dropout):
        self.w, self.leaks, self.heads, self.dropout, self.drop = weights, leaks, heads, dropout, drop

    def conv(self, name, x, stride=1):
        weight = self.w[f"{name}.weight"]
        return F.conv1d(x, weight, self.w[f"{name}.bias"], stride, weight.shape[2] // 2)

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def channel_norm(self, name, x):
        return F.layer_norm(x.mT, x.shape[1:2], self.w[f"{name}.gamma"], self.w[f"{name}.beta"], 1e-4).mT

    def attend(self, q, k, v, bias, dropout=0.0, turn=lambda x: x):
        q, k, v = (x.unflatten(2, (self.heads, -1)).transpose(1, 2).contiguous() for x in (q, k, v))
        return F.scaled_dot_product_attention(turn(q), turn(k), v, bias[:, None], dropout).transpose(1, 2).flatten(2)

    @staticmethod
    def rope(x):
        d = x.shape[3] // 2
        angles = torch.outer(torch.arange(x.shape[2]), 10000 ** (-torch.arange(0, d, 2) / d)).repeat(1, 2).to(x.device)
        swapped = torch.cat([-x[..., d // 2 : d], x[..., : d // 2]], 3)
        return torch.cat([x[..., :d] * angles.cos() + swapped * angles.sin(), x[..., d:]], 3)

    def with_voice(self, x, speakers):
        if "spk_emb.weight" not in self.w:
            return x
        return torch.cat([x, self.w["spk_emb.weight"][speakers, :, None].expand(-1, -1, x.shape[2])], 1)

    def encode(self, tokens, mask, speakers):
        table, p = self.w["encoder.emb.weight"], self.dropout
        x = start = table[tokens].mT * math.sqrt(table.shape[1])
        for i in range(3):
            x = self.conv(f"encoder.prenet.conv_layers.{i}", x * mask)
            x = self.drop(self.channel_norm(f"encoder.prenet.norm_layers.{i}", x).relu(), 5 * p)
        x = self.with_voice(start + self.conv("encoder.prenet.proj", x), speakers)
        for i in range(sum(name.endswith("conv_q.bias") for name in self.w)):
            at = f"encoder.encoder.{{}}.{i}".format
            q, k, v = (self.conv(f"{at('attn_layers')}.conv_{letter}", x * mask).mT for letter in "qkv")
            y = self.conv(f"{at('attn_layers')}.conv_o", self.attend(q, k, v, (mask - 1) * 1e4, p, self.rope).mT)
            x = self.channel_norm(at("norm_layers_1"), x + self.drop(y, p))
            y = self.drop(self.conv(f"{at('ffn_layers')}.conv_1", x * mask).relu(), p)
            y = self.conv(f"{at('ffn_layers')}.conv_2", y * mask)
            x = self.channel_norm(at("norm_layers_2"), x + self.drop(y, p))
        y = x.detach()
        for n in (1, 2):
            y = self.conv(f"encoder.proj_w.conv_{n}", y * mask).relu()
            y = self.drop(self.channel_norm(f"encoder.proj_w.norm_{n}", y), p)
        return self.conv("encoder.proj_m", x) * mask, self.conv("encoder.proj_w.proj", y) * mask

    def unit(self, name, x, mask):
        x = self.conv(f"{name}.block.0", x * mask)
        affine = self.w[f"{name}.block.1.weight"], self.w[f"{name}.block.1.bias"]
        if self.leaks:
            return F.mish(F.group_norm(x, 8, *affine)) * mask
        clips = [F.group_norm(clip[None, :, : int(real.sum())], 8, *affine) for clip, real in zip(x, mask, strict=True)]
        return F.mish(torch.cat([F.pad(clip, (0, x.shape[2] - clip.shape[2])) for clip in clips]))

    def stage(self, name, x, mask, time):
        y = self.unit(f"{name}.0.block1", x, mask) + self.linear(f"{name}.0.mlp.1", F.mish(time))[..., None]
        x = (self.unit(f"{name}.0.block2", y, mask) + self.conv(f"{name}.0.res_conv", x * mask)).mT
        name, p = f"{name}.1.0", self.dropout / 2
        y = F.layer_norm(x, x.shape[2:], self.w[f"{name}.norm1.weight"], self.w[f"{name}.norm1.bias"])
        q, k, v = (self.linear(f"{name}.attn1.to_{letter}", y) for letter in "qkv")
        y = self.attend(q, k, v, mask if self.leaks else mask.log())
        x = x + self.drop(self.linear(f"{name}.attn1.to_out.0", y), p)
        y = F.layer_norm(x, x.shape[2:], self.w[f"{name}.norm3.weight"], self.w[f"{name}.norm3.bias"])
        y = self.linear(f"{name}.ff.net.0.proj", y)
        alpha, beta = self.w[f"{name}.ff.net.0.alpha"].exp(), self.w[f"{name}.ff.net.0.beta"].exp()
        y = y + 1 / (beta + 1e-9) * torch.sin(y * alpha) ** 2
        return (x + self.linear(f"{name}.ff.net.2", self.drop(y, p))).mT * mask

    def decode(self, noisy, means, mask, time, speakers):
        x, half, at = self.with_voice(torch.cat([noisy, means], 1), speakers), mask[..., ::2], "decoder.estimator."
        angles = 1000 * time[:, None] * torch.logspace(0, -4, x.shape[1] // 2, device=x.device)
        time = self.linear(f"{at}time_mlp.linear_1", torch.cat([angles.sin(), angles.cos()], 1))
        time = self.linear(f"{at}time_mlp.linear_2", F.silu(time))
        fine = self.stage(f"{at}down_blocks.0", x, mask, time)
        coarse = self.stage(f"{at}down_blocks.1", self.conv(f"{at}down_blocks.0.2.conv", fine, 2), half, time)
        x = self.conv(f"{at}down_blocks.1.2", coarse)
        for i in range(2):
            x = self.stage(f"{at}mid_blocks.{i}", x, half, time)
        x = self.stage(f"{at}up_blocks.0", torch.cat([x, coarse], 1), half, time)
        x = F.conv_transpose1d(
            x, self.w[f"{at}up_blocks.0.2.conv.weight"], self.w[f"{at}up_blocks.0.2.conv.bias"], 2, 1
        )
        x = self.conv(f"{at}up_blocks.1.2", self.stage(f"{at}up_blocks.1", torch.cat([x, fine], 1), mask, time))
        return self.conv(f"{at}final_proj", self.unit(f"{at}final_block", x, mask)) * mask

    def losses(self, tokens, mels, speakers, time, noises):
        """The three means, from lists of clips on the CPU."""
        device = time.device
        (ids, token_mask), (y, mask), (z, _) = (
            [part.to(device) for part in pad(rows, multiple)]
            for rows, multiple in ((tokens, 1), (mels, 4), (noises, 4))
        )
        means, log_durations = (x.float() for x in self.encode(ids, token_mask, speakers))
        real, packings = token_mask[:, 0].bool(), [Packing(list(map(len, rows)), device) for rows in (tokens, mels)]
        found = search_durations(means.mT[real], packings[0], y.mT[mask[:, 0].bool()], packings[1])
        durations = torch.zeros_like(ids).masked_scatter(real, found)[..., None]
        frames, ends = torch.arange(y.shape[2], device=device), durations.cumsum(1)
        aligned = means @ ((frames < ends) & (frames >= ends - durations)).float()
        t, values = time[:, None, None], mask.sum() * y.shape[1]
        velocity = self.decode((1 - (1 - 1e-4) * t) * z + t * y, aligned, mask, time, speakers)
        return {
            "duration": (log_durations - (1e-8 + durations.mT).log() * token_mask).square().sum() / token_mask.sum(),
            "prior": (0.5 * ((y - aligned) ** 2 + math.log(2 * math.pi)) * mask).sum() / values,
            "flow": (velocity - (y - (1 - 1e-4) * z)).square().sum() / values,
        }
