"""A transformers backbone over packed sequences, where a probe shows that to be right."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graftwork import Packing, attention, pack

log = logging.getLogger("graftwork")

_IMPLEMENTATION = "graftwork_packed_sdpa"
_ROWS_ON_CPU = 2048
"""Rows in one call, so that a layer's activations stay in the processor's cache."""
_ROWS_PADDED = 8192
_WINDOWS = ("attention_chunk_size", "window_size", "attention_window")

_is_packed_call: ContextVar[bool] = ContextVar("is_packed_call", default=False)


class Packed:
    """`Packed(model)(ids [N], packing)` gives the last hidden states [N, D], of an encoder or a causal model.

    Not a module: the task's own model holds `model`, which stays usable in the ordinary way.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        # A model that supports flash attention tells each layer's sliding window to the attention function.
        names = _WINDOWS if getattr(model, "_supports_flash_attn", False) else (*_WINDOWS, "sliding_window")
        windows = (getattr(model.config, name, None) for name in names)
        self._longest = min((window for window in windows if isinstance(window, int) and window > 0), default=2**31)
        self._first_position = 0 if model.device.type == "meta" else self._probe()  # there, only its size is asked
        if not self.is_packed:
            _say_once(model.config.model_type)

    @property
    def is_packed(self) -> bool:
        """False where the model runs in length-sorted padded batches instead."""
        return self._first_position is not None

    def __call__(self, ids: Tensor, packing: Packing) -> Tensor:
        # Packed attention knows no other kind of window, so it is right only for sequences that fit in one.
        if self._first_position is None or max(packing.lengths) > self._longest:
            return self._padded(ids, packing)
        in_parts = ids.device.type == "cpu" and not self._needs_one_call
        groups = list(_runs(packing.lengths, _ROWS_ON_CPU)) if in_parts else [packing.lengths]
        # Looked up once: each look-up's gradient is as large as the whole vocabulary.
        rows = self._embed(ids)
        if len(groups) == 1:
            return self._packed(rows, packing, self._first_position)
        parts = zip(rows.split_with_sizes([sum(group) for group in groups]), groups, strict=True)
        return torch.cat([self._packed(part, Packing(group), self._first_position) for part, group in parts])

    @property
    def _needs_one_call(self) -> bool:
        """Under FSDP, which marks its modules so, every process must call each block equally often."""
        return getattr(self.model, "_is_fsdp_managed_module", False)

    def _embed(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.model.get_input_embeddings()(ids)
        return rows

    def _packed(self, rows: Tensor, packing: Packing, first_position: int) -> Tensor:
        positions = packing.positions + first_position
        token = _is_packed_call.set(True)
        try:
            # Without a mask, transformers would read the positions back from the device, to look for packing.
            inputs = {
                "position_ids": positions[None],
                "attention_mask": torch.ones_like(positions, dtype=torch.bool)[None],
            }
            return self._run(inputs_embeds=rows[None], graftwork_packing=packing, **inputs)[0]
        finally:
            _is_packed_call.reset(token)

    def _padded(self, ids: Tensor, packing: Packing) -> Tensor:
        sequences, lengths = packing.split(ids), packing.lengths
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        states: dict[int, Tensor] = {}
        while order:
            longest = lengths[order[0]]
            batch = [index for index in order[: max(1, _ROWS_PADDED // longest)] if lengths[index] >= 0.7 * longest]
            if self._needs_one_call:
                batch = order
            order = order[len(batch) :]
            rows = [sequences[index] for index in batch]
            padded = pad_sequence(
                rows, batch_first=True, padding_value=getattr(self.model.config, "pad_token_id", 0) or 0
            )
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            for index, row in zip(batch, self._run(input_ids=padded, attention_mask=mask), strict=True):
                states[index] = row[: lengths[index]]
        return torch.cat([states[index] for index in range(len(lengths))])

    def _run(self, **inputs: Any) -> Tensor:
        if hasattr(self.model.config, "use_cache"):
            inputs["use_cache"] = False
        states: Tensor = self.model(**inputs)[0]
        return states

    @torch.no_grad()
    def _probe(self) -> int | None:
        """The position at which packed sequences start, if with it packed equals alone and nothing leaks."""
        model, config = self.model, self.model.config
        training, implementation = model.training, config._attn_implementation
        usable = [token % config.vocab_size for token in range(11, 99, 3)]
        usable = [token for token in usable if token != getattr(config, "pad_token_id", None)]
        first, other, second = (torch.tensor(usable[a:b], device=model.device) for a, b in ((0, 5), (5, 10), (10, 17)))
        model.eval()
        try:
            alone = torch.cat([self._run(input_ids=ids[None])[0] for ids in (first, second)])
            if implementation == "sdpa" and not getattr(config, "attn_logit_softcapping", None):
                _register()
                config._attn_implementation = _IMPLEMENTATION
                for start in (0, (getattr(config, "pad_token_id", 0) or 0) + 1):  # RoBERTa counts from its padding id
                    if self._is_right(start, alone, pack([first, second]), pack([other, second])):
                        return start
                config._attn_implementation = implementation
            return None
        finally:
            model.train(training)

    def _is_right(
        self, start: int, alone: Tensor, pair: tuple[Tensor, Packing], changed: tuple[Tensor, Packing]
    ) -> bool:
        try:
            together, beside_another = (self._packed(self._embed(ids), at, start) for ids, at in (pair, changed))
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
        # Exactly equal: a tolerance would pass a small model's small leak.
        second = slice(pair[1].lengths[0], None)
        isolated = torch.equal(together[second], beside_another[second])
        return isolated and bool((together - alone).abs().max() <= 1e-4 * alone.abs().max())


def _runs(lengths: list[int], limit: int) -> Iterator[list[int]]:
    """Consecutive sequences, about equally many rows in each run."""
    target = sum(lengths) / -(-sum(lengths) // limit)
    start, rows = 0, 0
    for end, length in enumerate(lengths, start=1):
        rows += length
        if rows >= target or end == len(lengths):
            yield lengths[start:end]
            start, rows = end, 0


@functools.cache
def _say_once(architecture: str) -> None:
    log.info("This %s model cannot run packed, so it runs in length-sorted padded batches.", architecture)


@functools.cache
def _register() -> None:
    """An attention that is packed where it is handed a packing, and transformers' own SDPA otherwise."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
        packing = options.pop("graftwork_packing", None)
        if packing is None:
            return sdpa_attention_forward(module, query, key, value, *mask, **options)
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        # RoPE widens queries and keys, and backward would keep them so.
        q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))  # -> [N, H, D]
        dropout, scale, window = options.get("dropout", 0.0), options.get("scaling"), options.get("sliding_window")
        return attention(q, k, v, packing, causal=causal, dropout=dropout, scale=scale, window=window)[None], None

    def mask(*arguments: Any, **options: Any) -> Any:
        if _is_packed_call.get():
            return None
        padding = options.get("attention_mask")
        if padding is not None and not padding.is_cpu:  # seeing whether it can be left out would wait for the device
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(*arguments, **options)

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
