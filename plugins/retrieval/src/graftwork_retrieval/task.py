"""The task `retrieval`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import graftwork
from graftwork import Context, Dataset, Example, Item, Step, UserError
from graftwork_hf import load_config
from graftwork_retrieval.data import prepared
from graftwork_retrieval.data.collections import CORPUS
from graftwork_retrieval.embedding import EmbeddingTask
from graftwork_retrieval.evaluation import measuring
from graftwork_retrieval.export import Refusal
from graftwork_retrieval.model import BiEncoder, LayerNorm
from graftwork_retrieval.pretrained.encoders import linear_layers
from graftwork_retrieval.pretrained.recipe import SIDES
from graftwork_retrieval.settings import RetrievalSettings
from graftwork_retrieval.training import mining, safe_defaults
from graftwork_retrieval.training.loss import batch_losses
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
        """The tokenizer that is saved with an exported adapter."""
        return self.tokens["document"].for_export()

    @functools.cached_property
    def temperature(self) -> float:
        return self.settings.temperature or (self.recipe.cosine_temperature if self.recipe.cosine else 1.0)

    @functools.cached_property
    def _teacher(self) -> Teacher:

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
        passages = 1 + links.listed_per_epoch(self.settings.negatives)
        return dataset.lengths("tokens") + links.corpus.lengths("tokens")[links.positives] * passages

    def shared_work(self, dataset: Dataset) -> np.ndarray:
        links = prepared.links_of(dataset)
        return links.token_hashes[links.positives]

    def describe(self, dataset: Dataset) -> Iterator[str]:
        recipe = self.recipe
        links = prepared.links_of(dataset)
        for side, table in zip(SIDES, (dataset, dataset.tables[CORPUS]), strict=True):
            tower = recipe.towers[side]
            median = np.median(table.lengths("tokens"))
            prefix = f', after the prefix "{tower.prefix}"' if tower.prefix else ""
            name = "Queries" if side == "query" else "Documents"
            cut = table.column("cut").mean()
            yield f"{name}: {median:.0f} tokens (median), {cut:.0%} cut at {tower.max_length}{prefix}"
        poolings = dict.fromkeys(" and ".join(tower.pooling) for tower in recipe.towers.values())
        template = ", through the chat template" if any(tower.chat for tower in recipe.towers.values()) else ""
        yield f"Embeddings: {' / '.join(poolings)} pooling{template}; {'cosine' if recipe.cosine else 'dot product'}"
        if listed := links.listed.mean():
            fact = f"Listed negatives: {listed:.1f} per example"
            if listed > 8 and self.settings.negatives is None:
                fact += "; task.negatives limits them, which makes steps faster"
            yield fact
        if synthetic := int(links.is_synthetic.sum()):
            written = int(dataset.column("generated").sum())
            origin = "spans of the passages; task.generator has a language model write them"
            if self.settings.generator:
                origin = f"{written:,} by {self.settings.generator}; spans replace those that failed the filter"
            yield f"Synthetic queries: {synthetic:,} ({origin})"
        elif self.settings.generator:
            yield "task.generator is not used: the data has queries. Give the documents as another --data."

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        links = prepared.links_of(dataset)
        if self.settings.teacher:
            self._teacher  # noqa: B018  loaded now, so that a wrong name is reported before step 1
        if links.is_scored.all():
            if batch_size == 1 or not np.ptp(dataset.column("similarity")):
                raise UserError(
                    "Scored pairs are learned by comparing them, so nothing would be learned. "
                    "train.batch_size must be above 1, and the scores must differ."
                )
            return

        if self.settings.negatives != 0:
            for index in np.flatnonzero(dataset.lengths("negatives")).tolist():
                listed = links.find(dataset.get("negatives", index))
                if not links.is_positive(listed, dataset.get("same", index)).all():
                    return
        mines = self._to_mine(dataset) and self.settings.mine_probability
        if mines and links.has_negative(mining.candidates(dataset, self.settings.mine_held_out)):
            return
        if batch_size == 1:
            raise UserError(
                "train.batch_size: with one pair in a batch and no listed or mined negatives, a query has no negative, "
                "so nothing would be learned. Raise it, or set task.mine."
            )
        if not links.has_negative(links.positives):
            raise UserError(mining.NO_NEGATIVES)

    def collate(self, items: Sequence[Item], dataset: Dataset) -> prepared.Batch:
        return prepared.collate(items, dataset, self.settings.negatives)

    def build(self) -> BiEncoder:
        return BiEncoder(
            self.base, self.recipe, self.settings, {side: self.tokens[side].skipped_tokens() for side in SIDES}
        )

    def fresh(self, model: nn.Module) -> dict[str, int]:
        return {name: 0 for name, _ in model.named_parameters() if name.split(".")[2] == "head"}

    def adapter_targets(self, model: nn.Module) -> list[str]:
        return [name for name in linear_layers(model) if name.split(".")[2] == "encoder"]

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
        """How many negatives to mine. A teacher needs some to score, so they are mined if the data lists none."""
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
            return measuring.final_evaluation(model, dataset, context)
        return graftwork.Evaluation(
            measuring.validation_metrics(
                lambda searcher, *arguments: searcher.dense(model, *arguments), dataset, context, self.settings
            )
        )

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        from graftwork_retrieval.export.gguf import GgufExporter, fits_gguf
        from graftwork_retrieval.export.onnx import OnnxExporter
        from graftwork_retrieval.export.sentence_transformers import SentenceTransformersExporter

        exporters = {
            "sentence-transformers": SentenceTransformersExporter(),
            "onnx": OnnxExporter(),
        }
        if fits_gguf(self):
            exporters["gguf"] = GgufExporter()
        # PEFT loads the encoder by the base model's name. If the base is a run, the export saves the encoder itself.
        tower = self.recipe.towers["query"]
        if "base" not in self.assets and (tower.folder or tower.adapted or load_config(self.base).model_type == "dpr"):
            exporters["peft"] = Refusal(
                "--format peft: this run's encoder is only a part of its base model (a Router, DPR, or another "
                "adapter), so PEFT could not load it. Use --format sentence-transformers, which holds the whole model."
            )
        return exporters
