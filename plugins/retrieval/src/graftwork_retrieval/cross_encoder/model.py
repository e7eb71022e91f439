"""The cross-encoder: a transformers sequence classifier over packed pairs. B pairs, N tokens, D width."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from graftwork import Base, Packing, UserError, pack, to_device, track
from graftwork_hf import Packed, load_config, load_model, load_tokenizer, stated_context

_TOKENS_AT_ONCE = 8192
_CHARACTERS_PER_TOKEN = 64
"""More than any text needs, and a bound on the time that one huge text can take."""


class PairTokens:
    """A query and a passage as one sequence, cut as sentence-transformers cuts it: the longer one first."""

    def __init__(self, base: Base, max_length: int | None = None) -> None:
        self.tokenizer = load_tokenizer(base)
        positions = stated_context(load_config(base)) or 512
        most = min(self.tokenizer.model_max_length, positions)
        if max_length and max_length > most:
            raise UserError(f"task.max_length: {base.name} takes {most} tokens at most, not {max_length}. Lower it.")
        self.max_length: int = max_length or most

    def __call__(self, queries: Sequence[str], passages: Sequence[str]) -> list[np.ndarray]:
        """For each pair [T, 2]: a token's id and its segment."""
        if not queries:
            return []
        sides = ([text[: self.max_length * _CHARACTERS_PER_TOKEN] for text in side] for side in (queries, passages))
        encoded = self.tokenizer(
            *sides, truncation=True, max_length=self.max_length, return_attention_mask=False, verbose=False
        )
        segments = encoded.get("token_type_ids") or [[0] * len(ids) for ids in encoded["input_ids"]]
        return [np.array(pair, np.int64).T for pair in zip(encoded["input_ids"], segments, strict=True)]


@dataclass
class Pairs:
    tokens: Tensor  # [N, 2]
    packing: Packing

    @classmethod
    def of(cls, pairs: Sequence[np.ndarray]) -> Pairs:
        return cls(*pack(pairs))


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load_classifier(base: Base, dropout: float | None = None) -> Any:
    """A cross-encoder as it is; a plain encoder under a new head with one output."""
    from transformers import AutoModel, AutoModelForSequenceClassification

    config = load_config(base, dropout=dropout)
    if is_classifier(config):
        if config.num_labels > 2:
            raise UserError(
                f"{base.name}: it is a classifier with {config.num_labels} classes. Give a model with one score."
            )
        return load_model(AutoModelForSequenceClassification, base, dropout)
    config.num_labels = 1
    try:
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    except ValueError:
        raise UserError(
            f"{base.name}: transformers has no classifier for a {config.model_type}. Use another."
        ) from None
    if base.with_weights:
        weights = load_model(AutoModel, Base(base.name, base.revision), dropout).state_dict()
        model.base_model.load_state_dict({k: v for k, v in weights.items() if "pooler" not in k}, strict=False)
    return model.eval()


_POOLINGS: list[Callable[[Tensor, Packing], Tensor]] = [
    lambda states, packing: states[packing.offsets[:-1].long()],
    lambda states, packing: packing.mean(states),
    lambda states, packing: states[packing.offsets[1:].long() - 1],
]
"""What the heads of transformers look at: the first token, the mean, the last token."""


class CrossEncoder(nn.Module):
    """Packed where a probe shows that to give the classifier's own scores; else in length-sorted padded batches."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier
        self._has_segments = getattr(classifier.config, "type_vocab_size", 0) > 1
        self._packed = Packed(_WithSegments(classifier.base_model, self._has_segments))
        self._pooling = self._probe() if self._packed.is_packed and classifier.device.type != "meta" else None

    def forward(self, pairs: Pairs) -> Tensor:
        """-> logits [B]"""
        logits = self._padded(pairs) if self._pooling is None else self._unpadded(pairs, self._pooling)
        logits = logits.float()
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    @torch.no_grad()
    def score(self, pairs: Sequence[np.ndarray], progress: str | None = None) -> Tensor:
        """Any number of pairs, in bounded memory. Sorted, so that equal lengths share a call of attention."""
        device = self.classifier.device
        order = np.argsort([-len(pair) for pair in pairs], kind="stable")
        batch_of = np.cumsum([len(pairs[index]) for index in order]) // _TOKENS_AT_ONCE
        batches = np.split(order, np.flatnonzero(np.diff(batch_of)) + 1) if len(pairs) else []
        logits = torch.empty(len(pairs), device=device)
        for batch in track(batches, progress, len(batches)) if progress else batches:
            packed = to_device(Pairs.of([pairs[index] for index in batch]), device)
            logits[to_device(torch.from_numpy(batch), device)] = self(packed)
        return logits

    def _unpadded(self, pairs: Pairs, pooling: Callable[[Tensor, Packing], Tensor]) -> Tensor:
        ids, segments = pairs.tokens.unbind(1)
        states = self._packed(ids + segments * self.classifier.config.vocab_size, pairs.packing)  # [N, D]
        pooled = pooling(states, pairs.packing)[:, None]  # [B, 1, D]
        # Each architecture has a head of its own, written into its forward. It is shown sequences of one token.
        head = copy.copy(self.classifier)
        head._modules = head._modules | {head.base_model_prefix: _Given(getattr(head.base_model, "pooler", None))}
        mask = torch.ones_like(pooled[..., 0], dtype=torch.long)
        logits: Tensor = type(head).forward(head, inputs_embeds=pooled, attention_mask=mask).logits
        return logits

    def _padded(self, pairs: Pairs) -> Tensor:
        sequences, lengths = pairs.packing.split(pairs.tokens), pairs.packing.lengths
        order, logits = sorted(range(len(lengths)), key=lambda index: -lengths[index]), dict[int, Tensor]()
        padding = self.classifier.config.pad_token_id
        while order:
            # A decoder finds its last token by the padding's id, and without one takes a single sequence.
            batch = [i for i in order[: 1 if padding is None else None] if lengths[i] >= 0.7 * lengths[order[0]]]
            order, rows = order[len(batch) :], [sequences[index] for index in batch]
            inputs = {
                "input_ids": pad_sequence([row[:, 0] for row in rows], True, padding or 0),
                "attention_mask": pad_sequence([torch.ones_like(row[:, 0]) for row in rows], True),
            }
            if self._has_segments:
                inputs["token_type_ids"] = pad_sequence([row[:, 1] for row in rows], True)
            logits |= dict(zip(batch, self.classifier(**inputs).logits, strict=True))
        return torch.stack([logits[index] for index in range(len(lengths))])

    @torch.no_grad()
    def _probe(self) -> Callable[[Tensor, Packing], Tensor] | None:
        ids = np.arange(11, 50, 3) % self.classifier.config.vocab_size
        tokens = np.stack([ids, (np.arange(len(ids)) % 5 > 2) * self._has_segments], 1)
        pairs = to_device(Pairs.of([tokens[:5], tokens[5:]]), self.classifier.device)
        expected, errors = self._padded(pairs), {}
        for pooling in _POOLINGS:
            try:
                errors[pooling] = float((self._unpadded(pairs, pooling) - expected).abs().max())
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # a head that needs more
                return None
        best = min(errors, key=errors.__getitem__)
        return best if errors[best] <= 1e-4 * float(expected.abs().max()) else None


class _WithSegments(nn.Module):
    """A backbone for `Packed`, which knows only ids: an id is `token + segment * vocabulary`."""

    def __init__(self, backbone: Any, has_segments: bool) -> None:
        super().__init__()
        self.backbone, self.config, self.has_segments = backbone, backbone.config, has_segments
        self.training = backbone.training

    @property
    def device(self) -> torch.device:
        return torch.device(self.backbone.device)

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return self._embed

    def _embed(self, ids: Tensor) -> Tensor:
        """[…] -> […, D + 1], with the segment in the last column."""
        rows = self.backbone.get_input_embeddings()(ids % self.config.vocab_size)
        return torch.cat([rows, (ids // self.config.vocab_size)[..., None].to(rows.dtype)], -1)

    def forward(self, input_ids: Tensor | None = None, inputs_embeds: Any = None, **inputs: Any) -> Any:
        rows = inputs_embeds if input_ids is None else self._embed(input_ids)
        if self.has_segments:
            inputs["token_type_ids"] = rows[..., -1].long()
        return self.backbone(inputs_embeds=rows[..., :-1], **inputs)


class _Given:
    """In a backbone's place: its states are what it is given."""

    def __init__(self, pooler: Any) -> None:
        self.pooler = pooler

    def __call__(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as States

        return States(inputs_embeds, self.pooler(inputs_embeds) if self.pooler else None)
