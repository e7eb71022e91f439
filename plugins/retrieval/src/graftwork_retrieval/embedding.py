"""The base class of the tasks that embed queries and documents: reading, tokenizing and prediction."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import graftwork
from graftwork import Dataset, Example, Item, Record, UserError
from graftwork_hf import pin_revision
from graftwork_retrieval.data import demo, prepared, reading
from graftwork_retrieval.data.collections import CORPUS, key
from graftwork_retrieval.data.query_or_document import side_and_text
from graftwork_retrieval.evaluation import measuring
from graftwork_retrieval.pretrained.recipe import ASSET, SIDES, Recipe, Side
from graftwork_retrieval.pretrained.recipe.reading import read_recipe
from graftwork_retrieval.pretrained.recipe.unstored import read_as_trained
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.settings import EncoderSettings, EvaluateOptions, PredictOptions
from graftwork_retrieval.training.endpoint import Endpoint
from graftwork_retrieval.training.generator import Generator

log = logging.getLogger("graftwork")


class EmbeddingTask(graftwork.Task):
    """A subclass's model must have `encode`, `width` and `cosine`, like `BiEncoder`."""

    PredictOptions = PredictOptions
    EvaluateOptions = EvaluateOptions
    settings: EncoderSettings
    base: graftwork.Base  # None only under `check --data-only`, which calls nothing but `read` and `defaults_for`

    formats = """
        Documents alone: a folder of Markdown, text, HTML, PDF and Word files, or records with a text field
        A table (CSV, TSV, JSON lines, Parquet) with query, positive and, if you have them, negative_1, negative_2, …
        Questions with the file that answers each: question and source
        Scored pairs: query, document and score; or sentence1, sentence2 and score
        A BEIR, MTEB or MS MARCO folder: corpus, queries and qrels
        A folder of files named train, dev and test, perhaps with a corpus; a Hugging Face dataset on disk
        DPR or ReLiK, Tevatron, FlagEmbedding, SQuAD, LlamaIndex
        TREC qrels, or pairs and triples of ids, with task.queries and task.corpus
        Any table without a header, with task.header=query,positive,negative
    """
    needs_base = True
    checks_monitor = True
    main_metrics = (*measuring.MAIN_METRICS, "spearman", "pearson")
    prepared_by = (
        "max_length",
        "query_length",
        "query_prefix",
        "document_prefix",
        "generator",
        "generator_url",
        "generator_prompt",
    )
    output = "embedding"

    def __init__(self, settings: Any, assets: graftwork.Assets, base: graftwork.Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor = graftwork.Monitor(settings.monitor, "min" if settings.monitor == "loss" else "max")
        self._is_training = True

    @functools.cached_property
    def recipe(self) -> Recipe:
        return self._with_settings(self._base_recipe())

    def _with_settings(self, recipe: Recipe) -> Recipe:
        return recipe.with_settings(self.settings.model_copy(update=self._lengths()))

    def _base_recipe(self) -> Recipe:
        return Recipe.load(self.assets) if ASSET in self.assets else read_as_trained(self.base)

    @functools.cached_property
    def tokens(self) -> dict[Side, Tokens]:
        return {side: Tokens(self.base, self.recipe.towers[side], side) for side in SIDES}

    @functools.cached_property
    def _generator(self) -> Generator | Endpoint:

        settings = self.settings
        assert settings.generator
        if settings.generator_url:
            return Endpoint(settings.generator_url, settings.generator, settings.generator_prompt, self._is_training)
        return Generator(settings.generator, settings.generator_prompt, self.device)

    def read(self, source: graftwork.Source) -> Iterable[Example]:
        self._is_training = source.options is None
        return reading.read(source, self.settings, self._tokens_for_splitting)

    def _tokens_for_splitting(self) -> Tokens | None:
        return Tokens(self.base, self._recipe_before_fit().towers["document"], "document") if self.base else None

    def _recipe_before_fit(self) -> Recipe:
        is_stored = ASSET in self.assets or "base" in self.assets
        recipe = self._base_recipe() if is_stored else read_recipe(self.base, self.settings, warn=False)
        return self._with_settings(recipe)

    def fit(self, examples: Iterable[Example]) -> None:
        recipe = self._base_recipe() if "base" in self.assets else read_recipe(self.base, self.settings)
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
        self.assets["queries"] = {"made_up": sum(bool(example.values["made_from"]) for example in examples)}

    def _lengths(self) -> dict[str, int | None]:
        """The maximum lengths from the settings, or else those of the run that is given as `--base`."""
        inherited = self.assets.get("lengths", {})
        return {name: getattr(self.settings, name) or inherited.get(name) for name in ("max_length", "query_length")}

    def prepare(self, examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
        rows = [dict(example.values) for example in examples]
        synthetic = [row for row in rows if row.get("made_from")]
        if synthetic and self.settings.generator:
            written = self._generator.queries(
                [row["made_from"] for row in synthetic], [row["query"] for row in synthetic]
            )
            for row, query in zip(synthetic, written, strict=True):
                row.update({"query": query, "generated": True, "quoted": row["positive"]} if query else {})
        if examples[0].split == CORPUS:
            tokens, cut = self.tokens["document"]([row["text"] for row in rows])
        else:
            tokens, cut = self.tokens["query"]([row["query"] for row in rows])
        for row, ids, was_cut in zip(rows, tokens, cut, strict=True):
            if (prefix := row.pop("prefix", None)) is not None:
                (ids,), (was_cut,) = self.tokens["query"]([row["query"]], prefix)
            if "query" in row:
                row["text"] = row.pop("query")
            if "negatives" in row:
                row |= {name: np.array(row[name], np.int64) for name in ("negatives", "alike")}
                row |= {name: np.array(row[name], np.float32) for name in ("score", "negative_scores", "similarity")}
                row["rest"] = self._without_quotation(row["made_from"], row["text"])
                row |= {"made_up": bool(row.pop("made_from")), "generated": "generated" in row}
            yield row | {"tokens": ids, "cut": was_cut, "same": key(ids.tobytes())}

    def _without_quotation(self, passage: str, query: str) -> np.ndarray:
        """Tokenize a passage with its synthetic query removed (the inverse cloze task).

        This is done for two in three queries that are short quotations. The others give an empty array.
        """
        if len(passage) < 3 * len(query) or query not in passage or not key(query) % 3:
            return np.empty(0, np.int32)
        return self.tokens["document"]([passage.replace(query, "", 1)])[0][0]

    def render(self, item: Item, dataset: Dataset) -> str:
        links = prepared.links_of(dataset)
        query = self.tokens["query"].tokenizer.decode(item["tokens"])
        document = self.tokens["document"].tokenizer.decode(links.corpus.get("tokens", links.positives[item.index]))
        return f"{query}  ->  {document if len(document) < 160 else f'{document[:110]} … {document[-40:]}'}"

    @classmethod
    def pin_base(cls, name: str) -> str:
        return pin_revision(name)

    def monitor_for(self, validation: Dataset) -> graftwork.Monitor:
        """If the validation data has any real queries, they select the best checkpoint."""
        links = prepared.links_of(validation)
        if self.monitor.name == "spearman" and not links.has_scores:
            raise UserError(
                "task.monitor: spearman needs scored pairs, and the validation data has none. "
                "Choose loss, or a ranking metric such as ndcg@10."
            )
        if "@" not in self.monitor.name or (~links.is_synthetic & ~links.is_scored).any():
            return self.monitor
        return graftwork.Monitor(
            "spearman" if links.has_scores else measuring.SYNTHETIC_PREFIX + self.monitor.name, "max"
        )

    def embed(
        self, model: Any, texts: Sequence[str], side: Side, width: int | None = None, tokens: Tokens | None = None
    ) -> Tensor:
        rows, _ = (tokens or self.tokens[side])(texts)
        return model.encode(rows, side, width)

    def predict(self, model: Any, rows: Sequence[Record], options: Any) -> list[graftwork.Output]:
        texts: dict[Side, dict[int, str]] = {side: {} for side in SIDES}
        for number, row in enumerate(rows):
            side, text = side_and_text(row, options.side, self.recipe, self.settings)
            texts[side][number] = text
        outputs: dict[int, graftwork.Output] = {}
        for side, chosen in texts.items():
            tokens, _ = self.tokens[side](list(chosen.values()))
            embeddings = model.encode(tokens, side, options.dimensions).tolist()
            for number, embedding, ids in zip(chosen, embeddings, tokens, strict=True):
                outputs[number] = graftwork.Output({"embedding": embedding, "tokens": len(ids)})
        return [outputs[number] for number in range(len(rows))]

    @classmethod
    def sample(cls, folder: Path) -> graftwork.Sample:
        return demo.sample(folder)

    def demonstrate(self, run: graftwork.Run, sample: graftwork.Sample) -> Iterable[str]:
        return demo.searches(self, run, sample)


def open_run(
    path: Path | str, checkpoint: str | int, device: str, precision: str = "auto"
) -> tuple[graftwork.Run, EmbeddingTask]:
    run = graftwork.load(path, checkpoint=checkpoint, device=device, precision=precision)
    if not isinstance(run.task, EmbeddingTask):
        name = run.manifest()["settings"]["task"]["name"]
        raise UserError(f'{path}: this is a run of "{name}". Give a retrieval run, or a static one.')
    return run, run.task
