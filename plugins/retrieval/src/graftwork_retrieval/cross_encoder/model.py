"""The cross-encoder: a transformers sequence classifier, run on packed pairs. B pairs, N tokens, D width."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from graftwork import Base, Packing, UserError, pack, to_device
from graftwork_hf import Packed, load_config, load_model, load_tokenizer, stated_context
from graftwork_retrieval.pretrained.batching import fill_in_batches
from graftwork_retrieval.pretrained.recipe import CHARACTERS_PER_TOKEN


class PairTokens:
    """Tokenizes a query and a passage as one sequence. As in sentence-transformers, the longer is truncated first."""

    def __init__(self, base: Base, max_length: int | None = None) -> None:
        self.tokenizer = load_tokenizer(base)
        positions = stated_context(load_config(base)) or 512
        limit = min(self.tokenizer.model_max_length, positions)
        if max_length and max_length > limit:
            raise UserError(f"task.max_length: {base.name} takes {limit} tokens at most, not {max_length}. Lower it.")
        self.max_length: int = max_length or limit

    def __call__(self, queries: Sequence[str], passages: Sequence[str]) -> list[np.ndarray]:
        """Return an array [T, 2] for each pair, with each token's id and segment."""
        if not queries:
            return []
        sides = ([text[: self.max_length * CHARACTERS_PER_TOKEN] for text in side] for side in (queries, passages))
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
    """Load a cross-encoder. A plain encoder gets a newly initialised head with one output."""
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
"""The inputs that transformers' classification heads use: the first token, the mean, or the last token."""


class CrossEncoder(nn.Module):
    """Runs on packed sequences if a test shows that this gives the classifier's own scores.

    Otherwise it runs on padded batches of similar length.
    """

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier
        self._has_segments = getattr(classifier.config, "type_vocab_size", 0) > 1
        self._packed = Packed(_WithSegments(classifier.base_model, self._has_segments))
        self._pooling = self._probe() if self._packed.is_packed and classifier.device.type != "meta" else None

    def forward(self, pairs: Pairs) -> Tensor:
        """Return each pair's logit, [B]."""
        logits = self._padded(pairs) if self._pooling is None else self._unpadded(pairs, self._pooling)
        logits = logits.float()
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    @torch.no_grad()
    def score(self, pairs: Sequence[np.ndarray], progress: str | None = None) -> Tensor:
        """The logits of any number of pairs, in bounded memory."""
        device = self.classifier.device
        logits = torch.empty(len(pairs), device=device)
        return fill_in_batches(logits, lambda batch: self(to_device(Pairs.of(batch), device)), pairs, progress)

    def _unpadded(self, pairs: Pairs, pooling: Callable[[Tensor, Packing], Tensor]) -> Tensor:
        ids, segments = pairs.tokens.unbind(1)
        states = self._packed(ids + segments * self.classifier.config.vocab_size, pairs.packing)  # [N, D]
        pooled = pooling(states, pairs.packing)[:, None]  # [B, 1, D]
        # Each architecture's head is written into its forward method. To run only the head, replace the backbone with a
        # stub and pass each pooled state as a sequence of one token.
        head = copy.copy(self.classifier)
        head._modules = head._modules | {
            head.base_model_prefix: _IdentityBackbone(getattr(head.base_model, "pooler", None))
        }
        mask = torch.ones_like(pooled[..., 0], dtype=torch.long)
        return type(head).forward(head, inputs_embeds=pooled, attention_mask=mask).logits

    def _padded(self, pairs: Pairs) -> Tensor:
        sequences = pairs.packing.split(pairs.tokens)
        lengths = pairs.packing.lengths
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        logits = dict[int, Tensor]()
        padding = self.classifier.config.pad_token_id
        while order:
            # A decoder finds its last token by the padding id. If it has none, it takes one sequence at a time.
            batch = [i for i in order[: 1 if padding is None else None] if lengths[i] >= 0.7 * lengths[order[0]]]
            order = order[len(batch) :]
            rows = [sequences[index] for index in batch]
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
        """Find the pooling that makes packed scores equal the padded ones, or return `None` if there is none."""
        ids = np.arange(11, 50, 3) % self.classifier.config.vocab_size
        tokens = np.stack([ids, (np.arange(len(ids)) % 5 > 2) * self._has_segments], 1)
        pairs = to_device(Pairs.of([tokens[:5], tokens[5:]]), self.classifier.device)
        expected = self._padded(pairs)
        errors = {}
        for pooling in _POOLINGS:
            try:
                errors[pooling] = float((self._unpadded(pairs, pooling) - expected).abs().max())
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # the head needs more input
                return None
        best = min(errors, key=errors.__getitem__)
        return best if errors[best] <= 1e-4 * float(expected.abs().max()) else None


class _WithSegments(nn.Module):
    """Passes segment ids through `Packed`, which takes only token ids, as `token + segment * vocabulary size`."""

    def __init__(self, backbone: Any, has_segments: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.config = backbone.config
        self.has_segments = has_segments
        self.training = backbone.training

    @property
    def device(self) -> torch.device:
        return self.backbone.device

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


class _IdentityBackbone:
    """Stands in for a backbone, and returns its input embeddings as the hidden states."""

    def __init__(self, pooler: Any) -> None:
        self.pooler = pooler

    def __call__(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as States

        return States(inputs_embeds, self.pooler(inputs_embeds) if self.pooler else None)
