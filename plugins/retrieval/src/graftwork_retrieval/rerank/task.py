"""The task `rerank`."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graftwork
from graftwork import Context, Dataset, Example, Item, Record, Step, UserError
from graftwork_hf import load_config, pin_revision
from graftwork_retrieval.cross_encoder.model import CrossEncoder, Pairs, PairTokens, is_classifier, load_classifier
from graftwork_retrieval.cross_encoder.scoring import score_texts
from graftwork_retrieval.data import demo, reading
from graftwork_retrieval.data.cells import join_texts
from graftwork_retrieval.data.prepared import group_of, links_of
from graftwork_retrieval.evaluation.measuring import (
    MAIN_METRICS,
    PRIMARY_METRIC,
    SYNTHETIC_PREFIX,
    CorpusSearcher,
    Query,
    queries_of,
)
from graftwork_retrieval.evaluation.ranking import Ranking
from graftwork_retrieval.export import Refusal
from graftwork_retrieval.index.retriever import Retriever
from graftwork_retrieval.pretrained.encoders import linear_layers
from graftwork_retrieval.pretrained.recipe import SIDES, TowerRecipe
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.rerank import candidates, evaluation
from graftwork_retrieval.rerank.settings import BM25, EvaluateOptions, RerankSettings
from graftwork_retrieval.settings import DataSettings
from graftwork_retrieval.task import Retrieval
from graftwork_retrieval.training import mining

log = logging.getLogger("graftwork")

_DEMO_BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"


@dataclass
class Batch:
    """A batch of B examples, each a query with up to G passages."""

    pairs: Pairs
    groups: Tensor  # [B, G]: indices into `pairs`, with the positive first, padded with -1


class Rerank(graftwork.Task):
    Settings = RerankSettings
    EvaluateOptions = EvaluateOptions
    settings: RerankSettings
    base: graftwork.Base  # None only under `check --data-only`, which calls nothing but `read`

    defaults = {
        "train": {"epochs": 1, "batch_size": 16, "micro_batch_size": 4},
        "optimizer.lr": 5e-5,
        "schedule": {"name": "linear", "warmup": 0.1},
    }
    adapter_defaults = {"optimizer.lr": 5e-4}
    formats = "Whatever `retrieval` reads: see `graftwork show retrieval`. Ratings need task.threshold"
    needs_base = True
    main_metrics = MAIN_METRICS
    prepared_by = ("max_length",)
    output = "score"
    monitor = graftwork.Monitor(PRIMARY_METRIC, "max")
    checks_monitor = True  # no setting changes it

    def __init__(self, settings: Any, assets: graftwork.Assets, base: graftwork.Base | None) -> None:
        super().__init__(settings, assets, base)
        self._found: dict[tuple[Any, ...], tuple[list[Query], list[Ranking]]] = {}

    @functools.cached_property
    def tokens(self) -> PairTokens:
        inherited = self.assets.load("pairs")["max_length"] if "pairs" in self.assets else None
        return PairTokens(self.base, self.settings.max_length or inherited)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that is saved with an exported adapter."""
        return self.tokens.tokenizer

    @functools.cached_property
    def _has_new_head(self) -> bool:
        return not is_classifier(load_config(self.base))

    def _single_text_tokens(self, length: int) -> Tokens:
        """A tokenizer for a query or a passage on its own, without a prefix."""
        return Tokens(self.base, TowerRecipe("", length, length), "document")

    @functools.cached_property
    def _retrieval(self) -> Retrieval:
        """A `retrieval` task, which prepares the data for this one."""
        settings = Retrieval.Settings(**self.settings.model_dump(include=set(DataSettings.model_fields)))
        return Retrieval(settings, self.assets, self.base)

    def read(self, source: graftwork.Source) -> Iterable[Example]:
        def tokens_for_splitting() -> Tokens | None:
            # A quarter of the length is left for the query.
            return self._single_text_tokens(self.tokens.max_length * 3 // 4) if self.base else None

        for example in reading.read(source, self._retrieval.settings, tokens_for_splitting):
            if example.values.get("similarity") is not None:
                raise UserError(
                    f"{example.place}: these pairs are rated, and a reranker learns which are relevant. "
                    "Give the lowest relevant rating as task.threshold."
                )
            yield example

    def fit(self, examples: Iterable[Example]) -> None:
        if not self._has_new_head and (labels := load_config(self.base).num_labels) != 1:
            raise UserError(f"--base {self.base.name}: its head has {labels} outputs. Give a model with one, or none.")
        self.assets.save("pairs", {"max_length": self.tokens.max_length})

    def prepare(self, examples: Sequence[Example]) -> Iterable[Mapping[str, Any]]:
        if "tokens" not in vars(self._retrieval):
            self._retrieval.tokens = dict.fromkeys(SIDES, self._single_text_tokens(self.tokens.max_length))
        return self._retrieval.prepare(examples)

    def _pair_lengths(self, dataset: Dataset) -> np.ndarray:
        """The untruncated length of each query with its positive.

        Joined, they need one opening token instead of two.
        """
        links = links_of(dataset)
        return dataset.lengths("tokens") + links.corpus.lengths("tokens")[links.positives] - 1

    def lengths(self, dataset: Dataset) -> np.ndarray:
        passages = 1 + self.settings.mine + links_of(dataset).listed_per_epoch(self.settings.negatives)
        return np.minimum(self._pair_lengths(dataset), self.tokens.max_length) * passages

    def describe(self, dataset: Dataset) -> Iterator[str]:
        lengths = self._pair_lengths(dataset)
        limit = self.tokens.max_length
        links = links_of(dataset)
        median = min(np.median(lengths), limit)
        yield f"Pairs: {median:.0f} tokens (median), {(lengths > limit).mean():.0%} cut at {limit}"
        yield f"Candidates: the top {self.settings.depth} of {self.settings.retriever}"
        if self._has_new_head and "base" not in self.assets:
            yield "The base model is not a cross-encoder, so it gets a new head, which needs many examples"
        if synthetic := int(links.is_synthetic.sum()):
            yield f"Synthetic queries: {synthetic:,} (spans of the passages)"
        if links.has_teacher:
            yield "The teacher's scores in the data are not used"

    def render(self, item: Item, dataset: Dataset) -> str:
        links = links_of(dataset)
        (pair,) = self.tokens([item["text"]], [links.corpus.get("text", links.positives[item.index])])
        text: str = self.tokenizer.decode(pair[:, 0])
        return text if len(text) < 240 else f"{text[:190]} … {text[-40:]}"

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        links = links_of(dataset)
        if self.settings.retriever != BM25:
            Retriever.open(self.settings.retriever, device="cpu", place="task.retriever")
        if not links.has_negative(links.rows):
            raise UserError(mining.NO_NEGATIVES)

    def _passages(self, item: Item, dataset: Dataset) -> np.ndarray:
        """The corpus rows of the positive and its negatives.

        If it has none, as in validation, other positives are used.
        """
        links = links_of(dataset)
        rows, _ = group_of(item.index, dataset, dataset.shared, self.settings.negatives)
        negatives = rows[~links.is_positive(rows, item["same"])]
        if not len(negatives):
            seed = [int(item["same"]) % 2**63, int(dataset.shared.get("epoch", 0))]
            drawn = np.random.default_rng(seed).choice(links.positives, 16)
            negatives = drawn[~links.is_positive(drawn, item["same"])][: max(1, self.settings.mine)]
        return np.array([rows[0], *dict.fromkeys(negatives)])

    def collate(self, items: Sequence[Item], dataset: Dataset) -> Batch:
        groups = [self._passages(item, dataset) for item in items]
        queries = [item["text"] for item, rows in zip(items, groups, strict=True) for _ in rows]
        pairs = self.tokens(queries, links_of(dataset).texts(np.concatenate(groups)))
        # Sort by length, so that pairs of equal length share one attention call.
        order = np.argsort([-len(pair) for pair in pairs], kind="stable")
        places = torch.from_numpy(np.argsort(order)).split([len(rows) for rows in groups])
        return Batch(Pairs.of([pairs[index] for index in order]), nn.utils.rnn.pad_sequence([*places], True, -1))

    @classmethod
    def pin_base(cls, name: str) -> str:
        return pin_revision(name)

    def build(self) -> CrossEncoder:
        return CrossEncoder(load_classifier(self.base, self.settings.dropout))

    def _is_in_encoder(self, model: Any, name: str) -> bool:
        return name.startswith(f"classifier.{model.classifier.base_model_prefix}.") and ".pooler." not in name

    def fresh(self, model: nn.Module) -> dict[str, int]:
        names = [name for name, _ in model.named_parameters()] if self._has_new_head else []
        return {name: 0 for name in names if not self._is_in_encoder(model, name)}

    def adapter_targets(self, model: nn.Module) -> list[str]:
        return [name for name in linear_layers(model) if self._is_in_encoder(model, name)]

    def loss(self, model: CrossEncoder, batch: Batch, step: Step) -> Tensor:
        logits = model(batch.pairs)[batch.groups]  # [B, G]
        is_real = batch.groups >= 0
        if self.settings.loss == "softmax":
            return logits.masked_fill(~is_real, -torch.inf).logsumexp(1) - logits[:, 0]
        # The positive weighs as much as all its negatives.
        negatives = (F.softplus(logits) * is_real)[:, 1:].sum(1) / (is_real.sum(1) - 1).clamp(min=1)
        return F.softplus(-logits[:, 0]) + negatives

    def _candidates(
        self, dataset: Dataset, context: Context, retriever: str, depth: int, for_mining: bool = False
    ) -> tuple[list[Query], list[Ranking]]:
        """The queries and their candidates. These are cached, since the retriever does not change."""
        if (cache_key := (dataset, retriever, depth, for_mining, context.final)) not in self._found:
            queries = queries_of(dataset)
            searcher = CorpusSearcher(dataset, context)
            if for_mining:
                searcher.rows = mining.candidates(dataset, self.settings.mine_held_out)
            elif not context.final:
                queries = queries[:: math.ceil(len(queries) / self.settings.validation_queries)]
            self._found[cache_key] = queries, candidates.retrieve(retriever, searcher, queries, depth)
        return self._found[cache_key]

    def before_epoch(self, model: CrossEncoder, dataset: Dataset, context: Context) -> dict[str, Tensor]:
        shared = {"epoch": torch.tensor(context.epoch)}
        settings = self.settings
        if settings.mine:
            with torch.random.fork_rng([]):  # a resumed run loads the retriever in another epoch
                found = self._candidates(dataset, context, settings.retriever, settings.depth, for_mining=True)
            shared["mined"] = candidates.draw_negatives(dataset, *found, settings.mine)
            log.info("Mined %.1f negatives per example.", (shared["mined"] != 0).sum(1).float().mean())
        return shared

    def evaluate(self, model: CrossEncoder, dataset: Dataset, context: Context) -> graftwork.Evaluation:
        options = context.options if context.final else EvaluateOptions()
        retriever = options.retriever or self.settings.retriever
        depth = options.depth or self.settings.depth
        queries, found = self._candidates(dataset, context, retriever, max(depth, evaluation.MIN_CANDIDATES))
        return evaluation.evaluate(model, self.tokens, dataset, queries, found, depth, context)

    def monitor_for(self, validation: Dataset) -> graftwork.Monitor:
        """If the validation data has any real queries, they select the best checkpoint."""
        prefix = SYNTHETIC_PREFIX if links_of(validation).is_synthetic.all() else ""
        return graftwork.Monitor(prefix + PRIMARY_METRIC, "max")

    def predict(self, model: CrossEncoder, rows: Sequence[Record], options: Any) -> list[graftwork.Output]:
        queries = []
        passages = []
        for row in rows:
            query = row.text("query") or row.text("question")
            passage = row.text("document") or row.text("passage") or row.text("text")
            if not query or not passage:
                raise UserError(f'{row.place}: a reranker scores pairs. Give rows with a "query" and a "document".')
            queries.append(query)
            passages.append(join_texts(row.text("title"), passage))
        logits = score_texts(model, self.tokens, queries, passages).double()
        return [graftwork.Output({"score": float(logit.sigmoid()), "logit": float(logit)}) for logit in logits]

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        from graftwork_retrieval.rerank.export import CrossEncoderExporter

        exporters: dict[str, graftwork.Exporter] = {"sentence-transformers": CrossEncoderExporter()}
        if self._has_new_head and "base" not in self.assets:
            exporters["peft"] = Refusal(
                "--format peft: the base model is a plain encoder, so it has no head for the adapter to be loaded "
                "under. Use --format sentence-transformers."
            )
        return exporters

    @classmethod
    def sample(cls, folder: Path) -> graftwork.Sample:
        """The same code search as in the demo of `retrieval`."""
        sample = demo.sample(folder)
        first, second = demo.held_out_rows(folder)[:2]
        rows = [{"query": first["query"], "document": row["positive"]["text"]} for row in (first, second)]
        settings = {"task.max_length": 64, "task.depth": 10, "task.validation_queries": 60, "train.steps": 24}
        return replace(sample, base=_DEMO_BASE, settings=settings, rows=rows)
