"""The task `retrieval`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

import graftwork
from graftwork import Context, Dataset, Example, Item, Record, Step, UserError
from graftwork_hf import pin_revision
from graftwork_retrieval.data import demo, prepared, reading
from graftwork_retrieval.data.collections import CORPUS, key
from graftwork_retrieval.data.query_or_document import side_and_text
from graftwork_retrieval.evaluation import measuring
from graftwork_retrieval.model import BiEncoder, LayerNorm
from graftwork_retrieval.pretrained.recipe import ASSET, SIDES, Recipe, Side
from graftwork_retrieval.pretrained.recipe.reading import read_recipe
from graftwork_retrieval.pretrained.recipe.unstored import read_as_trained
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.settings import EvaluateOptions, PredictOptions, RetrievalSettings
from graftwork_retrieval.training import mining, safe_defaults
from graftwork_retrieval.training.loss import batch_losses

if TYPE_CHECKING:
    from graftwork_retrieval.training.generator import Generator
    from graftwork_retrieval.training.teacher import Teacher

log = logging.getLogger("graftwork")

_MINED_FOR_A_TEACHER = 3


class Retrieval(graftwork.Task):
    Settings = RetrievalSettings
    PredictOptions = PredictOptions
    EvaluateOptions = EvaluateOptions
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
    formats = """
        Documents alone: a folder of Markdown, text, HTML, PDF and Word files, or records with a text
        A table (CSV, TSV, JSON lines, Parquet) with query, positive and, if you have them, negative_1, negative_2, …
        Scored pairs: query, document and score; or sentence1, sentence2 and score
        A BEIR, MTEB or MS MARCO folder: corpus, queries and qrels
        A folder of files named train, dev and test, perhaps with a corpus; a Hugging Face data set on disk
        DPR or ReLiK, Tevatron, FlagEmbedding, SQuAD, LlamaIndex
        TREC qrels, or pairs and triples of ids, with task.queries and task.corpus
        Any list without a header, with task.header=query,positive,negative
    """
    needs_base = True
    coupled = True
    checks_monitor = True
    prepared_by = ("max_length", "query_length", "query_prefix", "document_prefix", "generator", "generator_prompt")
    output = "embedding"

    def __init__(self, settings: Any, assets: graftwork.Assets, base: graftwork.Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor = graftwork.Monitor(settings.monitor, "min" if settings.monitor == "loss" else "max")

    @functools.cached_property
    def recipe(self) -> Recipe:
        return self._base_recipe().with_settings(self.settings.model_copy(update=self._lengths()))

    def _base_recipe(self) -> Recipe:
        assert self.base is not None
        return Recipe.load(self.assets) if ASSET in self.assets else read_as_trained(self.base)

    @functools.cached_property
    def tokens(self) -> dict[Side, Tokens]:
        assert self.base is not None
        return {side: Tokens(self.base, self.recipe.towers[side], side) for side in SIDES}

    @property
    def tokenizer(self) -> Any:
        """What an adapter's export saves beside it."""
        return self.tokens["document"].for_export()

    @functools.cached_property
    def temperature(self) -> float:
        return self.settings.temperature or (self.recipe.cosine_temperature if self.recipe.cosine else 1.0)

    @functools.cached_property
    def _generator(self) -> Generator:
        from graftwork_retrieval.training.generator import Generator

        assert self.settings.generator
        return Generator(self.settings.generator, self.settings.generator_prompt, self.device)

    @functools.cached_property
    def _teacher(self) -> Teacher:
        from graftwork_retrieval.training.teacher import Teacher

        assert self.settings.teacher
        return Teacher(self.settings.teacher, self.device, sum(t.max_length for t in self.recipe.towers.values()))

    def read(self, source: graftwork.Source) -> Iterable[Example]:
        return reading.read(source, self.settings, self._tokens_to_cut_by)

    def _tokens_to_cut_by(self) -> Tokens | None:
        return Tokens(self.base, self._recipe_before_fit().towers["document"], "document") if self.base else None

    def _recipe_before_fit(self) -> Recipe:
        assert self.base is not None
        is_stored = ASSET in self.assets or "base" in self.assets
        recipe = self._base_recipe() if is_stored else read_recipe(self.base, self.settings, warn=False)
        return recipe.with_settings(self.settings.model_copy(update=self._lengths()))

    def defaults_for(self, examples: Iterable[Example]) -> Mapping[str, Any]:
        if self.base is None:
            return {}
        probe = safe_defaults.Probe(self.base, self._recipe_before_fit(), self.settings, self.device)
        if not all(example.values.get("made_from") for example in examples):
            return safe_defaults.for_real_queries((example.values["query"] for example in examples), probe)
        return safe_defaults.defaults(
            [example.values["made_from"] for example in examples], probe, "base" in self.assets
        )

    def fit(self, examples: Iterable[Example]) -> None:
        assert self.base is not None
        from_run = "base" in self.assets
        recipe = self._base_recipe() if from_run else read_recipe(self.base, self.settings)
        prompts = {example.values["prefix"] for example in examples}
        if len(prompts) == 1 and None not in prompts and self.settings.query_prefix is None:
            recipe = recipe.with_prefix("query", *prompts)
        prefix = recipe.with_settings(self.settings).towers["query"].prefix
        if others := prompts - {None, prefix}:
            log.warning(
                'Rows are trained with a "prompt" of their own, such as "%s". predict, index and exports know only '
                'the run\'s query prefix, "%s"; task.query_prefix sets it.',
                min(others),
                prefix,
            )
        recipe.save(self.assets)
        self.assets["lengths"] = self._lengths()

    def _lengths(self) -> dict[str, int | None]:
        """As set; else as in a run that is the base."""
        inherited = self.assets.get("lengths", {})
        return {name: getattr(self.settings, name) or inherited.get(name) for name in ("max_length", "query_length")}

    def prepare(self, examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
        rows = [dict(example.values) for example in examples]
        made_up = [row for row in rows if row.get("made_from")]
        if made_up and self.settings.generator:
            for row, query in zip(made_up, self._generator.queries([row["made_from"] for row in made_up]), strict=True):
                row.update({"query": query, "generated": True, "quoted": row["positive"]} if query else {})
        if examples[0].split == CORPUS:
            tokens, cut = self.tokens["document"]([row["text"] for row in rows])
        else:
            tokens, cut = self.tokens["query"]([row["query"] for row in rows])
        for row, ids, was_cut in zip(rows, tokens, cut, strict=True):
            item = dict(row)
            if (prefix := item.pop("prefix", None)) is not None:
                (ids,), (was_cut,) = self.tokens["query"]([row["query"]], prefix)
            if "query" in item:
                item["text"] = item.pop("query")
            if "negatives" in item:
                item["negatives"] = np.array(item["negatives"], np.int64)
                item |= {name: np.array(item[name], np.float32) for name in ("score", "negative_scores", "similarity")}
                item["rest"] = self._without_quotation(item["made_from"], item["text"])
                item |= {"made_up": bool(item.pop("made_from")), "generated": "generated" in item}
            yield item | {"tokens": ids, "cut": was_cut, "same": key(ids.tobytes())}

    def _without_quotation(self, passage: str, query: str) -> np.ndarray:
        """The tokens of a made-up query's passage without that query, for two in three (inverse cloze); else none."""
        if len(passage) < 3 * len(query) or query not in passage or not key(query) % 3:
            return np.empty(0, np.int32)
        return self.tokens["document"]([passage.replace(query, "", 1)])[0][0]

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
        yield f"Vectors: {' / '.join(poolings)} pooling{template}; {'cosine' if recipe.cosine else 'dot product'}"
        if listed := prepared.links_of(dataset).listed.mean():
            fact = f"Listed negatives: {listed:.1f} per example"
            if listed > 8 and self.settings.negatives is None:
                fact += "; task.negatives bounds them, and the time of a step"
            yield fact
        if made_up := int(prepared.links_of(dataset).is_made_up.sum()):
            written = int(dataset.column("generated").sum())
            origin = "spans of the passages; task.generator has a language model write them"
            if self.settings.generator:
                origin = f"{written:,} by {self.settings.generator}; spans replace those that failed the filter"
            yield f"Made-up queries: {made_up:,} ({origin})"
        elif self.settings.generator:
            yield "task.generator is not used: the data has queries. Give the documents as another --data."

    def render(self, item: Item, dataset: Dataset) -> str:
        links = prepared.links_of(dataset)
        query = self.tokens["query"].tokenizer.decode(item["tokens"])
        document = self.tokens["document"].tokenizer.decode(links.corpus.get("tokens", links.positives[item.index]))
        return f"{query}  ->  {document if len(document) < 160 else f'{document[:110]} … {document[-40:]}'}"

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        links = prepared.links_of(dataset)
        queries, same = np.unique(dataset.column("same")), links.same
        if self.settings.teacher:
            self._teacher  # noqa: B018  loaded now, so that a wrong name is told before step 1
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
                "train.batch_size: alone in its batch, with no negative listed or mined, a query meets no negative, "
                "so nothing would be learned. Raise it, or set task.mine."
            )
        if not is_negative_for_some_query(links.positives):
            raise UserError(
                "--data: every passage is a positive of every query, so there is no negative and nothing would be "
                "learned. Add other queries with their own passages, or list negatives."
            )

    def collate(self, items: Sequence[Item], dataset: Dataset) -> prepared.Batch:
        return prepared.collate(items, dataset, self.settings.negatives)

    @classmethod
    def pin_base(cls, name: str) -> str:
        return pin_revision(name)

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
        return graftwork.Evaluation(measuring.during_training(model, dataset, context, self.settings))

    def monitor_for(self, validation: Dataset) -> graftwork.Monitor:
        """Real queries decide where there are any."""
        links = prepared.links_of(validation)
        if self.monitor.name == "spearman" and not links.has_scores:
            raise UserError(
                "task.monitor: spearman needs scored pairs, and the validation data has none. "
                "Choose loss, or a ranking metric such as ndcg@10."
            )
        if "@" not in self.monitor.name or (~links.is_made_up & ~links.is_scored).any():
            return self.monitor
        return graftwork.Monitor("spearman" if links.has_scores else measuring.MADE_UP + self.monitor.name, "max")

    def embed(
        self, model: BiEncoder, texts: Sequence[str], side: Side, width: int | None = None, tokens: Tokens | None = None
    ) -> Tensor:
        rows, _ = (tokens or self.tokens[side])(texts)
        return model.encode(rows, side, width)

    def predict(self, model: BiEncoder, rows: Sequence[Record], options: Any) -> list[graftwork.Output]:
        texts: dict[Side, dict[int, str]] = {side: {} for side in SIDES}
        for number, row in enumerate(rows):
            side, text = side_and_text(row, options.side, self.recipe, self.settings)
            texts[side][number] = text
        outputs: dict[int, graftwork.Output] = {}
        for side, chosen in texts.items():
            tokens, _ = self.tokens[side](list(chosen.values()))
            vectors = model.encode(tokens, side, options.dimensions).tolist()
            for number, vector, ids in zip(chosen, vectors, tokens, strict=True):
                outputs[number] = graftwork.Output({"embedding": vector, "tokens": len(ids)})
        return [outputs[number] for number in range(len(rows))]

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        from graftwork_retrieval.export.onnx import OnnxExporter
        from graftwork_retrieval.export.peft import NoPeftExporter, peft_finds_encoder
        from graftwork_retrieval.export.sentence_transformers import SentenceTransformersExporter

        assert self.base is not None
        exporters = {"sentence-transformers": SentenceTransformersExporter(), "onnx": OnnxExporter()}
        # Of a run as base, the adapter's export saves the encoder itself.
        if "base" not in self.assets and not peft_finds_encoder(self.base, self.recipe.towers["query"]):
            exporters["peft"] = NoPeftExporter()
        return exporters

    @classmethod
    def sample(cls, folder: Path) -> graftwork.Sample:
        return demo.sample(folder)

    def demonstrate(self, run: graftwork.Run, sample: graftwork.Sample) -> Iterable[str]:
        return demo.searches(self, run, sample)


def open_run(
    path: Path | str, checkpoint: str | int, device: str, precision: str = "auto"
) -> tuple[graftwork.Run, Retrieval]:
    run = graftwork.load(path, checkpoint=checkpoint, device=device, precision=precision)
    if not isinstance(run.task, Retrieval):
        raise UserError(
            f'{path}: this is a run of "{run.manifest()["settings"]["task"]["name"]}". Give a retrieval run.'
        )
    return run, run.task
