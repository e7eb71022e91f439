"""Continuing prompts, a batch at once: by our own loop for Llama and its like, else by that of transformers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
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
    """Each prompt's new tokens, up to and with the first of `ends`, whatever the other prompts.

    A row is cut at its `max_new_tokens`, or where the `context` is full. `ends` and `context` are by default the
    model's; the rest of its generation configuration is not used. Without `options`, the likeliest token is taken.
    """
    arrays = [np.asarray(prompt, np.int64) for prompt in prompts]
    ends = end_tokens(model) if ends is None else list(ends)
    context = context or stated_context(model.config) or sys.maxsize
    limits = []
    for number, (prompt, most) in enumerate(zip(arrays, np.broadcast_to(max_new_tokens, len(arrays)), strict=True)):
        limits.append(min(int(most), context - len(prompt)))
        if not len(prompt) or limits[-1] < 1:
            raise UserError(
                f"generate: prompt {number + 1} has {len(prompt):,} tokens and room for {max(0, limits[-1]):,} more. "
                "Both must be at least 1: check max_new_tokens, and the prompt against the model's context."
            )

    results: dict[int, list[int]] = {}
    for group in _groups([len(prompt) for prompt in arrays], limits, context):
        own = [arrays[row] for row in group]
        chooser = sampler(own, options or SamplingOptions(), model.device)
        own_limits = [limits[row] for row in group]
        if use_cache and llama.suits(model, max(map(len, own)) + max(own_limits)):
            continued = _decode(model, own, own_limits, ends, chooser)
        else:
            continued = _continue(model, own, own_limits, ends, chooser, use_cache)
        for row, tokens in zip(group, continued, strict=True):
            length = next((place + 1 for place, token in enumerate(tokens) if token in ends), len(tokens))
            results[row] = tokens[: min(length, limits[row])]
    return [results[row] for row in range(len(arrays))]


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _groups(lengths: list[int], limits: list[int], context: int) -> Iterator[list[int]]:
    """Rows that can run together. One that has ended is still fed until all have, and must not leave the context."""
    waiting = sorted(range(len(lengths)), key=lambda row: -limits[row])
    while waiting:
        group = [row for row in waiting if lengths[row] + limits[waiting[0]] <= context]
        waiting = [row for row in waiting if row not in group]
        yield group


def _decode(
    model: Any, prompts: list[np.ndarray], limits: list[int], ends: list[int], sampler: Sampler
) -> list[list[int]]:
    """A row that has ended leaves the model's batch. The sampler still sees all, each with its last logits."""
    decoder, device = llama.Decoder(model, sampler.first_token, sampler.options.compile), model.device
    seen, (ids, packing) = to_device((torch.from_numpy(_padded(prompts)), pack(prompts)), device)
    rows, index = list(range(len(prompts))), torch.arange(len(prompts), device=device)
    continued: list[list[int]] = [[] for _ in prompts]
    ending, unread = set(ends), 0
    logits = decoder(ids, packing)
    packing = Packing([1] * len(rows), device)
    while True:
        chosen = sampler.choose(seen, logits.float())
        seen, unread = torch.cat([seen, chosen[:, None]], 1), unread + 1
        if unread == steps_between_reads(device) or all(len(continued[row]) + unread >= limits[row] for row in rows):
            tokens, unread = seen[:, -unread:].tolist(), 0  # the only wait for the device
            for row in rows:
                continued[row] += tokens[row]
            kept = [
                n for n, row in enumerate(rows) if ending.isdisjoint(tokens[row]) and len(continued[row]) < limits[row]
            ]
            if not kept:
                return continued
            if len(kept) < len(rows):
                decoder.cache.keep(kept, places := to_device(torch.tensor(kept), device))
                rows, index, packing = [rows[n] for n in kept], index[places], Packing([1] * len(kept), device)
        if len(rows) == len(prompts):
            logits = decoder(chosen, packing)
        else:
            logits = logits.index_copy(0, index, decoder(chosen[index], packing))


def _padded(prompts: list[np.ndarray]) -> np.ndarray:
    """On the left with each row's own first token, which adds nothing to what a repetition penalty has seen."""
    width = max(map(len, prompts))
    return np.stack([np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts])


def _continue(
    model: Any, prompts: list[np.ndarray], limits: list[int], ends: list[int], sampler: Sampler, use_cache: bool
) -> list[list[int]]:
    """The only wait for the device in a step is transformers' own, to see whether all rows have ended."""
    from transformers import GenerationConfig, LogitsProcessorList

    width, padded = max(map(len, prompts)), _padded(prompts)
    mask = np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts]).astype(np.int64)
    input_ids, attention_mask, most = to_device([torch.tensor(each) for each in (padded, mask, limits)], model.device)

    def leave_one_choice(ids: Tensor, logits: Tensor) -> Tensor:
        chosen = sampler.choose(ids, logits[:, sampler.first_token :])
        if ends:  # a row at its limit must not keep the batch going
            chosen = chosen.masked_fill(most <= ids.shape[1] - width, ends[0])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    config = GenerationConfig(
        max_new_tokens=max(limits), eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0, use_cache=use_cache
    )
    # transformers fills what is unset from the model's own configuration, and would add its penalties to ours.
    # The model itself must keep that configuration: a server pauses this call, and starts others on the same model.
    unconfigured = object.__new__(type(model))
    vars(unconfigured).update(vars(model), generation_config=GenerationConfig())
    with parametrize.cached():  # a vocabulary's old and new rows are joined once, not for each token
        output = unconfigured.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            generation_config=config,
            synced_gpus=False,  # one process generates, with gathered weights; the others would never answer
            logits_processor=LogitsProcessorList([leave_one_choice]),
        )
    tokens: list[list[int]] = output[:, width:].tolist()
    return tokens
