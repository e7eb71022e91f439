"""Batched generation, with our own loop for Llama-style models and with that of transformers for the others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from graftwork import Packing, UserError, pack, to_device
from graftwork_hf import llama
from graftwork_hf.decoding import steps_between_reads
from graftwork_hf.loading import stated_context
from graftwork_hf.sampling import Sampler, SamplingOptions


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[Sequence[int] | np.ndarray],
    max_new_tokens: int | Sequence[int],
    options: SamplingOptions | None = None,
    *,
    ends: Sequence[int] | None = None,
    context: int | None = None,
    sampler: Callable[[list[np.ndarray], Any, torch.device], Sampler] = Sampler,
    use_cache: bool = True,
) -> list[list[int]]:
    """Return each prompt's new tokens, up to and including the first of `ends`. Other prompts do not affect them.

    A row is cut at its `max_new_tokens`, or where the `context` is full. `ends` and `context` are by default the
    model's; the rest of its generation configuration is not used. Without `options`, the likeliest token is taken.
    """
    arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
    ends = end_tokens(model) if ends is None else list(ends)
    context = context or stated_context(model.config) or sys.maxsize
    limits = []
    for prompt, requested in zip(arrays, np.broadcast_to(max_new_tokens, len(arrays)), strict=True):
        limits.append(limit := min(int(requested), context - len(prompt)))
        if not len(prompt) or limit < 1:
            raise UserError(
                f"generate: prompt {len(limits)} has {len(prompt):,} tokens and room for {max(0, limit):,} more. "
                "Both must be at least 1: check max_new_tokens, and the prompt against the model's context."
            )

    results: list[list[int]] = [[] for _ in arrays]
    waiting = sorted(range(len(arrays)), key=lambda row: -limits[row])
    while waiting:
        # A row that has ended may still be fed until all have, so each row of a batch needs room for the most steps.
        steps = limits[waiting[0]]
        rows = [row for row in waiting if len(arrays[row]) + steps <= context]
        waiting = [row for row in waiting if row not in rows]
        batch, batch_limits = [arrays[row] for row in rows], [limits[row] for row in rows]
        batch_sampler = sampler(batch, options or SamplingOptions(), model.device)
        if use_cache and llama.suits(model, max(map(len, batch)) + steps):
            generated = _decode(model, batch, batch_limits, ends, batch_sampler)
        else:
            generated = _generate_by_transformers(model, batch, batch_limits, ends, batch_sampler, use_cache)
        for row, tokens in zip(rows, generated, strict=True):
            for token in tokens[: limits[row]]:
                results[row].append(token)
                if token in ends:
                    break
    return results


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _decode(
    model: Any, prompts: list[np.ndarray], limits: list[int], ends: list[int], sampler: Sampler
) -> list[list[int]]:
    """A row that has ended leaves the model's batch. The sampler still sees every row, with its latest logits."""
    decoder, device = llama.Decoder(model, sampler.first_token, sampler.options.compile), model.device
    seen = to_device(_left_padded(prompts), device)
    rows, index = list(range(len(prompts))), torch.arange(len(prompts), device=device)
    continued: list[list[int]] = [[] for _ in prompts]
    ending, unread = set(ends), 0
    logits = decoder(*to_device(pack(prompts), device))
    packing = Packing([1] * len(rows), device)
    while True:
        chosen = sampler.choose(seen, logits.float())
        seen = torch.cat([seen, chosen[:, None]], 1)
        unread += 1
        if unread == steps_between_reads(device) or all(len(continued[row]) + unread >= limits[row] for row in rows):
            tokens = seen[:, -unread:].tolist()  # the only wait for the device
            unread = 0
            for row in rows:
                continued[row] += tokens[row]
            kept = [
                n for n, row in enumerate(rows) if ending.isdisjoint(tokens[row]) and len(continued[row]) < limits[row]
            ]
            if not kept:
                return continued
            if len(kept) < len(rows):
                kept_index = to_device(torch.tensor(kept), device)
                decoder.cache.keep(kept, kept_index)
                rows = [rows[n] for n in kept]
                index = index[kept_index]
                packing = Packing([1] * len(kept), device)
        if len(rows) == len(prompts):
            logits = decoder(chosen, packing)
        else:
            logits = logits.index_copy(0, index, decoder(chosen[index], packing))


def _left_padded(prompts: list[np.ndarray]) -> Tensor:
    """Each row is padded with its own first token, so that padding does not affect the repetition penalty."""
    width = max(map(len, prompts))
    return torch.from_numpy(np.stack([np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts]))


def _generate_by_transformers(
    model: Any, prompts: list[np.ndarray], limits: list[int], ends: list[int], sampler: Sampler, use_cache: bool
) -> list[list[int]]:
    """The only wait for the device in a step is transformers' own, to see whether all rows have ended."""
    from transformers import GenerationConfig, LogitsProcessorList

    padded = _left_padded(prompts)
    width = padded.shape[1]
    mask = torch.stack([torch.arange(width) >= width - len(prompt) for prompt in prompts]).long()
    input_ids, attention_mask, row_limits = to_device([padded, mask, torch.tensor(limits)], model.device)

    def force_choice(ids: Tensor, logits: Tensor) -> Tensor:
        chosen = sampler.choose(ids, logits[:, sampler.first_token :])
        if ends:  # a row at its limit must not keep the batch going
            chosen = chosen.masked_fill(row_limits <= ids.shape[1] - width, ends[0])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    config = GenerationConfig(
        max_new_tokens=max(limits), eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0, use_cache=use_cache
    )
    # transformers fills what is unset from the model's own configuration, and would add its penalties to ours.
    # The model itself must keep that configuration: a server pauses this call, and starts others on the same model.
    without_defaults = object.__new__(type(model))
    vars(without_defaults).update(vars(model), generation_config=GenerationConfig())
    with parametrize.cached():  # a vocabulary's old and new rows are joined once, not for each token
        output = without_defaults.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            generation_config=config,
            synced_gpus=False,  # only one process generates, so waiting for the others would hang
            logits_processor=LogitsProcessorList([force_choice]),
        )
    return output[:, width:].tolist()
