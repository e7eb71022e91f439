"""How far training moves from the base model, and which of its weights it changes.

Synthetic queries help a base model that is weak on the documents, and harm one that is strong. Metrics on them rise
in both cases, so the model is judged by two other signs: whether its tokenizer knows the language, and whether it can
search at all.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from graftwork import Base, Inference
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.pretrained.encoders import load_encoder_config
from graftwork_retrieval.pretrained.recipe import SIDES, Recipe
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.settings import RetrievalSettings

log = logging.getLogger("graftwork")

_ALWAYS = {"train.epochs": 1, "optimizer.lr": 7e-5, "task.dropout": 0.0}
_FOR_A_WEAK_BASE = _ALWAYS | {"train.keep_base": 0.25, "task.embedding_lr": 7e-4}
_FOR_A_STRONG_BASE = _ALWAYS | {"train.keep_base": 0.9}
_SPANS_FOR_A_STRONG_BASE = 512
_FOR_A_FOREIGN_LANGUAGE = {"optimizer.lr": 3e-5, "task.embedding_lr": 2e-3, "task.dropout": 0.0}
"""The base model mainly lacks the meanings of its word pieces. At the usual learning rate, its layers just overfit."""
_QUERIES_PROBED = 2000
_LEAST_QUERIES = 50
_FOREIGN, _FOREIGN_TO_A_MULTILINGUAL, _MULTILINGUAL_TOKENS = 0.42, 0.7, 100_000
"""If the tokenizer splits at least this share of short words, the language counts as unknown.

A multilingual vocabulary has a higher limit, because it splits up to half the words of languages that it knows.
"""
_NO_RETRIEVER = 0.6
"""A base model that finds less than this share of what BM25 finds has not learned to search."""
_PROBED = 96
_WIDEST_PROBED = 1024
_SHORT_WORD = re.compile(r"\b[^\W\d_\u0e00-\u109f\u2e80-\ud7ff]{3,8}\b")
"""Only short words count, since long ones are split in any language. Scripts without spaces are left out."""


class Probe:
    """Tests the base model before a run is created."""

    def __init__(self, base: Base, recipe: Recipe, settings: RetrievalSettings, device: torch.device) -> None:
        self.base = base
        self.recipe = recipe
        self.settings = settings
        self.device = device
        self.tokens = {side: Tokens(base, recipe.towers[side], side) for side in SIDES}

    def is_small(self) -> bool:
        """Whether the model is small enough to load here.

        A large one may fit only when sharded or quantized for training.
        """
        tower = self.recipe.towers["document"]
        return load_encoder_config(self.base, tower.folder, tower.adapted).hidden_size <= _WIDEST_PROBED

    def quotations_found(self, passages: Sequence[str]) -> tuple[float, float]:
        """How often the base model, and how often BM25, ranks a passage first when given a few of its words."""
        openings = [text.split()[:48] for text in passages]  # the model may not see the end of a long row
        queries = [" ".join(words[len(words) // 2 :][:12]) for words in openings]
        runtime = Inference(self.device)
        skipped_tokens = {side: self.tokens[side].skipped_tokens() for side in SIDES}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # for the layers that settings add
            model = runtime.place(BiEncoder(self.base, self.recipe, self.settings, skipped_tokens))
        with runtime.inferring():
            query_embeddings = model.encode(self.tokens["query"](queries)[0], "query")
            best = (
                (query_embeddings @ model.encode(self.tokens["document"](passages)[0], "document").T).argmax(1).tolist()
            )
        dense = sum(number == found for number, found in enumerate(best))
        lexical = sum(number in hits for number, hits in enumerate(Bm25.of(passages).search(queries, 1)))
        return dense / len(passages), lexical / len(passages)


def defaults(passages: Iterable[str], probe: Probe, is_run: bool) -> Mapping[str, Any]:
    """The defaults for training on synthetic queries alone.

    If the base model `is_run`, it is assumed to search well.
    """
    texts = [text[:2000] for text in dict.fromkeys(passages) if re.search(r"\w", text[:2000])]
    tokenizer = probe.tokens["document"].tokenizer
    split = share_split(tokenizer, texts)
    evidence = f"its tokenizer splits {split:.0%} of their short words"
    is_weak = _is_foreign(split, tokenizer)
    if texts and not is_weak and not is_run and probe.is_small():
        dense, lexical = probe.quotations_found(texts[:_PROBED])
        evidence += f", and it finds the source of {dense:.0%} of quotations (BM25: {lexical:.0%})"
        is_weak = dense < _NO_RETRIEVER * lexical
    if is_weak:
        log.info("The base model seems weak on these documents: %s. So it gets full training.", evidence)
        return _FOR_A_WEAK_BASE
    log.info(
        "The base model seems to suit these documents: %s. "
        "Synthetic queries could harm it, so by default the run stays close "
        "to it (train.keep_base), and will search much as it does. To gain more, train on real queries.",
        evidence,
    )
    return _FOR_A_STRONG_BASE | ({} if probe.settings.generator else {"train.max_examples": _SPANS_FOR_A_STRONG_BASE})


def for_real_queries(queries: Iterable[str], probe: Probe) -> Mapping[str, Any]:
    texts = [text[:2000] for text in islice(queries, _QUERIES_PROBED)]
    tokenizer = probe.tokens["query"].tokenizer
    split = share_split(tokenizer, texts)
    if len(texts) < _LEAST_QUERIES or not _is_foreign(split, tokenizer) or not probe.is_small():
        return {}
    log.info(
        "The base model's tokenizer splits %.0f%% of the queries' short words, as in a language that it does not know. "
        "So by default mostly its token embeddings learn (task.embedding_lr), unless an adapter freezes them.",
        100 * split,
    )
    return _FOR_A_FOREIGN_LANGUAGE


def _is_foreign(split: float, tokenizer: Any) -> bool:
    return split >= (_FOREIGN if len(tokenizer) < _MULTILINGUAL_TOKENS else _FOREIGN_TO_A_MULTILINGUAL)


def share_split(tokenizer: Any, texts: Iterable[str]) -> float:
    """The share of the texts' short words that are not a single token."""
    counts = Counter(word for text in texts for word in _SHORT_WORD.findall(text))
    if not counts:
        return 0.0
    # Add a space before each word, as in a text, because byte-level vocabularies make it part of the token.
    rows = tokenizer([f" {word}" for word in counts], add_special_tokens=False)["input_ids"]
    is_split = (len(ids) > 1 or tokenizer.unk_token_id in ids for ids in rows)
    return sum(count for count, split in zip(counts.values(), is_split, strict=True) if split) / counts.total()
