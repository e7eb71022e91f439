"""Runs a transformers backbone on packed sequences, if a test shows that its outputs stay the same."""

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
"""Roughly how many rows go into one call on a CPU, so that a layer's activations fit in the processor's cache."""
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
        # A model on the meta device is only being built to measure its size.
        self._first_position = 0 if model.device.type == "meta" else self._probe()
        if not self.is_packed:
            _log_fallback_once(model.config.model_type)

    @property
    def is_packed(self) -> bool:
        """False where the model runs in length-sorted padded batches instead."""
        return self._first_position is not None

    def __call__(self, ids: Tensor, packing: Packing) -> Tensor:
        # Packed attention knows no other kind of window, so it is right only for sequences that fit in one.
        if self._first_position is None or max(packing.lengths) > self._longest:
            return self._padded(ids, packing)
        # One lookup for all groups, because each lookup's gradient is as large as the whole embedding.
        rows = self.model.get_input_embeddings()(ids)
        is_split = ids.device.type == "cpu" and not self._needs_one_call
        groups = list(_balanced_groups(packing.lengths, _ROWS_ON_CPU)) if is_split else []
        if len(groups) < 2:
            return self._packed(rows, packing, self._first_position)
        parts = zip(rows.split_with_sizes([sum(group) for group in groups]), groups, strict=True)
        return torch.cat([self._packed(part, Packing(group), self._first_position) for part, group in parts])

    @property
    def _padding_id(self) -> int:
        return getattr(self.model.config, "pad_token_id", None) or 0

    @property
    def _needs_one_call(self) -> bool:
        """Under FSDP, every process must call each block equally often."""
        return getattr(self.model, "_is_fsdp_managed_module", False)

    def _packed(self, rows: Tensor, packing: Packing, first_position: int) -> Tensor:
        positions = packing.positions[None] + first_position
        token = _is_packed_call.set(True)
        try:
            # Without a mask, transformers would read the positions back from the device, to look for packing.
            mask = torch.ones_like(positions, dtype=torch.bool)
            return self._run(
                inputs_embeds=rows[None], position_ids=positions, attention_mask=mask, graftwork_packing=packing
            )[0]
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
            padded = pad_sequence(rows, batch_first=True, padding_value=self._padding_id)
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            outputs = self._run(input_ids=padded, attention_mask=mask)
            for index, output in zip(batch, outputs, strict=True):
                states[index] = output[: lengths[index]]
        return torch.cat([states[index] for index in range(len(lengths))])

    def _run(self, **inputs: Any) -> Tensor:
        if hasattr(self.model.config, "use_cache"):
            inputs["use_cache"] = False
        return self.model(**inputs)[0]

    @torch.no_grad()
    def _probe(self) -> int | None:
        """The first position id with which packed sequences give the right outputs, or `None` if there is none."""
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
                for start in (0, self._padding_id + 1):  # RoBERTa's positions start after its padding id
                    if self._packs_correctly(start, alone, first, other, second):
                        return start
                config._attn_implementation = implementation
            return None
        finally:
            model.train(training)

    def _packs_correctly(self, start: int, alone: Tensor, first: Tensor, other: Tensor, second: Tensor) -> bool:
        """Whether `first` and `second` give the same outputs packed as `alone`, and nothing leaks into `second`."""

        def run(neighbour: Tensor) -> Tensor:
            ids, packing = pack([neighbour, second])
            return self._packed(self.model.get_input_embeddings()(ids), packing, start)

        try:
            together, with_other_neighbour = run(first), run(other)
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
        # They must be exactly equal, because a tolerance would miss a small model's small leak.
        isolated = torch.equal(together[len(first) :], with_other_neighbour[len(other) :])
        return isolated and bool((together - alone).abs().max() <= 1e-4 * alone.abs().max())


def _balanced_groups(lengths: list[int], limit: int) -> Iterator[list[int]]:
    """Split the lengths into consecutive groups that have about equally many rows, and roughly `limit` at most."""
    target = sum(lengths) / -(-sum(lengths) // limit)
    start, rows = 0, 0
    for end, length in enumerate(lengths, start=1):
        rows += length
        if rows >= target or end == len(lengths):
            yield lengths[start:end]
            start, rows = end, 0


@functools.cache
def _log_fallback_once(architecture: str) -> None:
    log.info("This %s model cannot run packed, so it runs in length-sorted padded batches.", architecture)


@functools.cache
def _register() -> None:
    """Register an attention function that is packed if it is given a packing, and is transformers' SDPA otherwise."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
        packing = options.pop("graftwork_packing", None)
        if packing is None:
            return sdpa_attention_forward(module, query, key, value, *mask, **options)
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        # RoPE returns queries and keys in fp32, which would take more memory when they are saved for backward.
        q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))  # -> [N, H, D]
        dropout, scale, window = options.get("dropout", 0.0), options.get("scaling"), options.get("sliding_window")
        return attention(q, k, v, packing, causal=causal, dropout=dropout, scale=scale, window=window)[None], None

    def mask(*arguments: Any, **options: Any) -> Any:
        if _is_packed_call.get():
            return None
        padding = options.get("attention_mask")
        if padding is not None and not padding.is_cpu:  # checking if the mask can be skipped would wait for the GPU
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return sdpa_mask(*arguments, **options)

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
