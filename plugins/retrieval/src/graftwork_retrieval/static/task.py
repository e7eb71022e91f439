"""The task `static`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graftwork
from graftwork import Context, Dataset, Evaluation, Example, Item, Step, UserError, setting
from graftwork_retrieval.data.collections import CORPUS
from graftwork_retrieval.data.prepared import links_of
from graftwork_retrieval.embedding import EmbeddingTask
from graftwork_retrieval.evaluation import measuring
from graftwork_retrieval.evaluation.measuring import PRIMARY_METRIC, SYNTHETIC_PREFIX
from graftwork_retrieval.evaluation.ranking import Ranking
from graftwork_retrieval.pretrained.recipe import SIDES, Side
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.settings import EncoderSettings, RetrievalSettings
from graftwork_retrieval.static import distilling
from graftwork_retrieval.static.distilling import SPANS
from graftwork_retrieval.static.model import StaticEncoder
from graftwork_retrieval.static.teacher import Teacher
from graftwork_retrieval.static.tokens import StaticTokens
from graftwork_retrieval.task import Retrieval

_START = "start"
_TIMED = 2000
_TIMED_WITH_THE_TEACHER = 64


class StaticSettings(EncoderSettings):
    passages: int = setting(1500, "The most passages that the teacher embeds for the model to imitate.", ge=2)
    spans: int = setting(16_000, "How many short spans of those passages the teacher embeds as queries.", ge=2)


class Static(EmbeddingTask):
    Settings = StaticSettings
    settings: StaticSettings
    bases = ("retrieval",)
    defaults = {
        "train": {"steps": 600, "batch_size": 8, "evaluate_every": 200, "log_every": 50, "precision": "fp32"},
        "optimizer": {"lr": 3e-3, "weight_decay": 0},
        "schedule": {"name": "linear", "warmup": 0.05},
    }

    def __init__(self, settings: Any, assets: graftwork.Assets, base: graftwork.Base | None) -> None:
        super().__init__(settings, assets, base)
        self._teacher_metrics: dict[Dataset, dict[str, float]] = {}

    @functools.cached_property
    def teacher(self) -> Teacher:
        settings = RetrievalSettings(**self.settings.model_dump(include=set(EncoderSettings.model_fields)))
        return Teacher(Retrieval(settings, self.assets, self.base), self.device)

    @functools.cached_property
    def tokens(self) -> dict[Side, Tokens]:
        """Queries use the same tokenizer and length limit as documents."""
        towers = {
            side: replace(self.recipe.towers["document"], prefix=self.recipe.towers[side].prefix) for side in SIDES
        }
        return {side: StaticTokens(self.base, towers[side], side) for side in SIDES}

    @functools.cached_property
    def _centres(self) -> dict[str, Tensor]:
        return self.assets.load_tensors("centres")

    def to_teacher_space(self, queries: Tensor, width: int | None = None) -> Tensor:
        """Map the student's query embeddings into the teacher's space, so that they can search the teacher's index."""
        centre, radius = (self._centres[name].to(queries.device) for name in ("query", "radius"))
        moved = (centre + radius * queries)[:, :width]
        return F.normalize(moved, dim=1) if self.recipe.cosine else moved

    # Data

    def read(self, source: graftwork.Source) -> Iterator[Example]:
        texts: dict[int, str] = {}
        for example in super().read(source):
            if example.split == CORPUS:
                texts[example.values["key"]] = example.values["text"]
            elif example.values.get("similarity") is not None:
                raise UserError(f"{example.place}: these pairs are rated. Say which are relevant, with task.threshold.")
            elif "positive" in example.values:
                example = replace(example, values={**example.values, "passage": texts[example.values["positive"]]})
            yield example
        is_validation = source.training_data and source.path.resolve() not in map(Path.resolve, source.training_data)
        if source.options is None and not (is_validation and source.data is None):
            yield from distilling.passages_and_spans(
                texts, self.settings.passages, self.settings.spans, str(source.path)
            )

    def fit(self, examples: Iterable[Example]) -> None:
        if _START in self.assets:
            raise UserError("--base: this is a static run. Give the bi-encoder that it was distilled from.")
        if "base" not in self.assets and (self.settings.projection or self.settings.layer_norm):
            raise UserError("task.projection and task.layer_norm describe a teacher that is a run. Leave them out.")
        super().fit(examples)
        queries = [example.values["query"] for example in examples]
        passages = list(dict.fromkeys(example.values["passage"] for example in examples))
        tokens: Any = self.tokens["document"]
        found = self.teacher.initial_weights(tokens, queries, passages)
        self.assets.save_tensors(_START, {name: found.pop(name) for name in ("embeddings", "weights")})
        self.assets.save_tensors("centres", found)

    def prepare(self, examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
        if examples[0].split == SPANS:
            rows = [example.values for example in examples]
            targets = {
                side: iter(self._targets([r["text"] for r in rows if r["side"] == side], side)) for side in SIDES
            }
            for row, ids in zip(rows, self.tokens["document"]([row["text"] for row in rows])[0], strict=True):
                is_passage = row["side"] == "document"
                yield {"tokens": ids, "target": next(targets[row["side"]]), "key": row["key"], "is_passage": is_passage}
        elif "positive" in examples[0].values:
            items = list(super().prepare(examples))
            for item, target in zip(items, self._targets([item["text"] for item in items], "query"), strict=True):
                del item["passage"]
                yield item | {"target": target}
        else:
            yield from super().prepare(examples)

    def _targets(self, texts: Sequence[str], side: Side) -> np.ndarray:
        return F.normalize(self.teacher.embed(texts, side).cpu() - self._centres[side], dim=1).numpy()

    def describe(self, dataset: Dataset) -> Iterator[str]:
        is_passage = dataset.tables[SPANS].column("is_passage")
        labelled = (~links_of(dataset).is_synthetic).sum()
        yield (
            f"The model learns the teacher's embeddings of {is_passage.sum():,} passages and {(~is_passage).sum():,} "
            f"spans, and {labelled:,} labelled pairs."
        )

    def collate(self, items: Sequence[Item], dataset: Dataset) -> distilling.Batch:
        return distilling.collate(items, dataset)

    # Model

    def build(self) -> StaticEncoder:
        return StaticEncoder(**self.assets.load_tensors(_START), unknown=self.tokens["document"].tokenizer.unk_token_id)

    def load_base(self, model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        """The weights belong to the teacher, so nothing is loaded."""
        return self.fresh(model)

    def fresh(self, model: nn.Module) -> dict[str, int]:
        return {name: 0 for name, _ in model.named_parameters()}

    def adapter_targets(self, model: nn.Module) -> list[str]:
        raise UserError("adapter: all of a static model's weights are new, so there is nothing to adapt. Leave it out.")

    def loss(self, model: StaticEncoder, batch: distilling.Batch, step: Step) -> graftwork.Losses:
        return distilling.losses(model, batch)

    # Use

    def evaluate(self, model: StaticEncoder, dataset: Dataset, context: Context) -> Evaluation:
        if context.final:
            return measuring.final_evaluation(model, dataset, context, functools.partial(self._teacher_rankings, model))
        metrics = measuring.validation_metrics(
            lambda searcher, *arguments: searcher.dense(model, *arguments), dataset, context, self.settings
        )
        if dataset not in self._teacher_metrics:
            self._teacher_metrics[dataset] = measuring.validation_metrics(
                lambda *arguments: self._teacher_rankings(model, *arguments)["teacher"], dataset, context, self.settings
            )
        name = measuring.metric_prefix_of(dataset) + PRIMARY_METRIC
        return Evaluation(metrics | {f"teacher/{name}": self._teacher_metrics[dataset][name]})

    def _teacher_rankings(
        self, model: StaticEncoder, searcher: measuring.CorpusSearcher, queries: Sequence[measuring.Query], depth: int
    ) -> dict[str, list[Ranking]]:
        """Search the teacher's passage embeddings twice: with the teacher's queries, and with the student's."""

        def encode(rows: np.ndarray) -> Tensor:
            return self.teacher.embed(searcher.links.texts(rows), "document", searcher.width)

        theirs = self.teacher.embed([query.text for query in queries], "query", searcher.width)
        ours = self.to_teacher_space(model.encode([query.tokens for query in queries], "query"), searcher.width)
        found = searcher.search(torch.cat([theirs, ours]), encode, [*queries, *queries], depth)
        return {"teacher": found[: len(queries)], "teacher_index": found[len(queries) :]}

    def monitor_for(self, validation: Dataset) -> graftwork.Monitor:
        """With only synthetic queries, use the loss. Word matching solves them, so they favour an untrained model."""
        monitor = super().monitor_for(validation)
        return graftwork.Monitor() if monitor.name.startswith(SYNTHETIC_PREFIX) else monitor

    def summarise(self, validation: Dataset, metrics: Mapping[str, float]) -> Iterator[str]:
        name = PRIMARY_METRIC if PRIMARY_METRIC in metrics else SYNTHETIC_PREFIX + PRIMARY_METRIC
        ours = metrics[name]
        theirs = metrics[f"teacher/{name}"]
        if theirs:
            yield f"Quality: {ours / theirs:.0%} of the teacher's nDCG@10 ({ours:.3f} against {theirs:.3f})."
        if name != PRIMARY_METRIC:
            yield (
                "That is on synthetic queries, which quote the documents. Questions in different words lose more, so "
                "check a few dozen with `graftwork evaluate` before you ship."
            )
        model = self.build().to(self.device)
        texts = links_of(validation).texts(range(min(len(validation.tables[CORPUS]), _TIMED)))
        ours = _texts_per_second(lambda some: self.embed(model, some, "document"), texts)
        theirs = _texts_per_second(lambda some: self.teacher.embed(some, "document"), texts[:_TIMED_WITH_THE_TEACHER])
        yield f"Speed: {ours / theirs:,.0f} times the teacher's ({ours:,.0f} against {theirs:,.0f} passages a second)."

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        from graftwork_retrieval.static.export import StaticExporter

        return {format: StaticExporter(format) for format in ("sentence-transformers", "model2vec")}


def _texts_per_second(embed: Callable[[list[str]], Tensor], texts: list[str]) -> float:
    embed(texts[:1])
    began = time.perf_counter()
    embed(texts).cpu()
    return len(texts) / (time.perf_counter() - began)
