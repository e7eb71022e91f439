"""The task `retrieval`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

import graftwork
from graftwork import Context, Dataset, Example, Item, Step, UserError
from graftwork_retrieval.data import prepared
from graftwork_retrieval.data.collections import CORPUS
from graftwork_retrieval.embedding import EmbeddingTask
from graftwork_retrieval.evaluation import measuring
from graftwork_retrieval.model import BiEncoder, LayerNorm
from graftwork_retrieval.pretrained.recipe import SIDES
from graftwork_retrieval.settings import RetrievalSettings
from graftwork_retrieval.training import mining, safe_defaults
from graftwork_retrieval.training.loss import batch_losses

if TYPE_CHECKING:
    from graftwork_retrieval.training.teacher import Teacher

log = logging.getLogger("graftwork")

_MINED_FOR_A_TEACHER = 3


class Retrieval(EmbeddingTask):
    Settings = RetrievalSettings
    settings: RetrievalSettings

    defaults = {
        "train": {"epochs": 2, "batch_size": 32, "micro_batch_size": 32},
        "optimizer.lr": 1e-4,
        "schedule": {"name": "linear", "warmup": 0.1},
    }
    adapter_defaults = {"optimizer.lr": 1e-3}
    presets = {
        "golden": {
            "task": {
                "separate_towers": True,
                "pooling": "mean",
                "layer_norm": True,
                "layer_norm_lr": 1e-4,
                "embedding_lr": None,
                "dropout": None,
                "similarity": "dot",
                "query_prefix": "",
                "document_prefix": "",
                "negatives": 0,
                "mine": 15,
                "monitor": "recall@100",
            },
            "optimizer": {"name": "radam", "lr": 1e-5, "weight_decay": 0.01},
            "schedule": {"name": "linear", "warmup": 0},
            "train": {"epochs": 10, "patience": 3},
        }
    }
    coupled = True

    @property
    def tokenizer(self) -> Any:
        """What an adapter's export saves beside it."""
        return self.tokens["document"].for_export()

    @functools.cached_property
    def temperature(self) -> float:
        return self.settings.temperature or (self.recipe.cosine_temperature if self.recipe.cosine else 1.0)

    @functools.cached_property
    def _teacher(self) -> Teacher:
        from graftwork_retrieval.training.teacher import Teacher

        assert self.settings.teacher
        return Teacher(self.settings.teacher, self.device, sum(t.max_length for t in self.recipe.towers.values()))

    def defaults_for(self, examples: Iterable[Example]) -> Mapping[str, Any]:
        if self.base is None:
            return {}
        probe = safe_defaults.Probe(self.base, self._recipe_before_fit(), self.settings, self.device)
        if not all(example.values.get("made_from") for example in examples):
            return safe_defaults.for_real_queries((example.values["query"] for example in examples), probe)
        return safe_defaults.defaults(
            [example.values["made_from"] for example in examples], probe, "base" in self.assets
        )

    def lengths(self, dataset: Dataset) -> np.ndarray:
        links = prepared.links_of(dataset)
        listed = links.listed if self.settings.negatives is None else np.minimum(links.listed, self.settings.negatives)
        return dataset.lengths("tokens") + links.corpus.lengths("tokens")[links.positives] * (1 + listed)

    def shared_work(self, dataset: Dataset) -> np.ndarray:
        links = prepared.links_of(dataset)
        return np.asarray(links.same[links.positives])

    def describe(self, dataset: Dataset) -> Iterator[str]:
        recipe = self.recipe
        for side, table in zip(SIDES, (dataset, dataset.tables[CORPUS]), strict=True):
            tower, median = recipe.towers[side], np.median(table.lengths("tokens"))
            prefix = f', after the prefix "{tower.prefix}"' if tower.prefix else ""
            name, cut = "Queries" if side == "query" else "Documents", table.column("cut").mean()
            yield f"{name}: {median:.0f} tokens (median), {cut:.0%} cut at {tower.max_length}{prefix}"
        poolings = dict.fromkeys(" and ".join(tower.pooling) for tower in recipe.towers.values())
        template = ", through the chat template" if any(tower.chat for tower in recipe.towers.values()) else ""
        yield f"Embeddings: {' / '.join(poolings)} pooling{template}; {'cosine' if recipe.cosine else 'dot product'}"
        if listed := prepared.links_of(dataset).listed.mean():
            fact = f"Listed negatives: {listed:.1f} per example"
            if listed > 8 and self.settings.negatives is None:
                fact += "; task.negatives limits them, which makes steps faster"
            yield fact
        if made_up := int(prepared.links_of(dataset).is_made_up.sum()):
            written = int(dataset.column("generated").sum())
            origin = "spans of the passages; task.generator has a language model write them"
            if self.settings.generator:
                origin = f"{written:,} by {self.settings.generator}; spans replace those that failed the filter"
            yield f"Synthetic queries: {made_up:,} ({origin})"
        elif self.settings.generator:
            yield "task.generator is not used: the data has queries. Give the documents as another --data."

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        links = prepared.links_of(dataset)
        queries, same = np.unique(dataset.column("same")), links.same
        if self.settings.teacher:
            self._teacher  # noqa: B018  loaded now, so that a wrong name is reported before step 1
        if links.is_scored.all():
            if batch_size == 1 or not np.ptp(dataset.column("similarity")):
                raise UserError(
                    "Scored pairs are learned by comparing them, so nothing would be learned. "
                    "train.batch_size must be above 1, and the scores must differ."
                )
            return

        def is_negative_for_some_query(pool: np.ndarray) -> bool:
            different = len(np.unique(same[pool]))
            return any(len(np.unique(same[links.known(query)])) < different for query in queries)

        if self.settings.negatives != 0 and any(
            np.setdiff1d(
                same[links.find(dataset.get("negatives", index))], same[links.known(dataset.get("same", index))]
            ).size
            for index in np.flatnonzero(dataset.lengths("negatives")).tolist()
        ):
            return
        mines = self._to_mine(dataset) and self.settings.mine_probability
        if mines and is_negative_for_some_query(mining.candidates(dataset, self.settings.mine_held_out)):
            return
        if batch_size == 1:
            raise UserError(
                "train.batch_size: with one pair in a batch and no listed or mined negatives, a query has no negative, "
                "so nothing would be learned. Raise it, or set task.mine."
            )
        if not is_negative_for_some_query(links.positives):
            raise UserError(
                "--data: every passage is a positive of every query, so there is no negative and nothing would be "
                "learned. Add other queries with their own passages, or list negatives."
            )

    def collate(self, items: Sequence[Item], dataset: Dataset) -> prepared.Batch:
        return prepared.collate(items, dataset, self.settings.negatives)

    def build(self) -> BiEncoder:
        assert self.base is not None
        return BiEncoder(self.base, self.recipe, self.settings, {side: self.tokens[side].unpooled() for side in SIDES})

    def fresh(self, model: nn.Module) -> dict[str, int]:
        return {name: 0 for name, _ in model.named_parameters() if name.split(".")[2] == "head"}

    def adapter_targets(self, model: nn.Module) -> list[str]:
        modules = model.named_modules()
        linear = [name for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")]
        return [name for name in linear if name.split(".")[2] == "encoder"]

    def parameter_groups(self, model: Any) -> Iterator[graftwork.Group]:
        if self.settings.embedding_lr:
            tables = dict.fromkeys(tower.encoder.get_input_embeddings() for tower in model.towers.values())
            yield from (graftwork.Group(table.parameters(), lr=self.settings.embedding_lr) for table in tables)
        for tower in model.towers.values():
            for stage in tower.head:
                if isinstance(stage, LayerNorm):
                    yield graftwork.Group(stage.parameters(), lr=self.settings.layer_norm_lr)

    def loss(self, model: BiEncoder, batch: prepared.Batch, step: Step) -> graftwork.Losses:
        return batch_losses(model, batch, step, self.settings, self.temperature)

    def _to_mine(self, dataset: Dataset) -> int:
        """A teacher needs negatives to score."""
        has_listed = self.settings.negatives != 0 and prepared.links_of(dataset).listed.any()
        return self.settings.mine or (_MINED_FOR_A_TEACHER if self.settings.teacher and not has_listed else 0)

    def before_epoch(self, model: BiEncoder, dataset: Dataset, context: Context) -> dict[str, Tensor]:
        shared = {} if self.settings.negatives is None else {"epoch": torch.tensor(context.epoch)}
        if count := self._to_mine(dataset):
            shared["mined"] = mining.mine(model, dataset, context, self.settings.model_copy(update={"mine": count}))
            log.info("Mined %.1f negatives per example.", (shared["mined"] != 0).sum(1).float().mean())
        if self.settings.teacher:
            shared["teacher"] = self._teacher.scores(dataset, shared, self.settings.negatives, context)
        return shared

    def evaluate(self, model: BiEncoder, dataset: Dataset, context: Context) -> graftwork.Evaluation:
        if prepared.links_of(dataset).has_scores:
            return graftwork.Evaluation(measuring.correlations(model, dataset, context))
        if context.final:
            return measuring.in_full(model, dataset, context)
        return graftwork.Evaluation(
            measuring.during_training(lambda trial, *asked: trial.dense(model, *asked), dataset, context, self.settings)
        )

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        from graftwork_retrieval.export.gguf import GgufExporter, fits_gguf
        from graftwork_retrieval.export.onnx import OnnxExporter
        from graftwork_retrieval.export.peft import NoPeftExporter, peft_finds_encoder
        from graftwork_retrieval.export.sentence_transformers import SentenceTransformersExporter

        assert self.base is not None
        exporters = {
            "sentence-transformers": SentenceTransformersExporter(),
            "onnx": OnnxExporter(),
        }
        if fits_gguf(self):
            exporters["gguf"] = GgufExporter()
        # Of a run as base, the adapter's export saves the encoder itself.
        if "base" not in self.assets and not peft_finds_encoder(self.base, self.recipe.towers["query"]):
            exporters["peft"] = NoPeftExporter()
        return exporters
