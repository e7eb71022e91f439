"""Classification and regression on a table."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import (
    Assets,
    Base,
    Context,
    Dataset,
    Evaluation,
    Example,
    Item,
    Losses,
    Output,
    Record,
    Sample,
    Source,
    Step,
    Sum,
    Task,
    UserError,
    to_device,
)
from graftwork_layers import Layer, collect_losses, penalty
from graftwork_tabular import metrics
from graftwork_tabular.cells import describe_outlier
from graftwork_tabular.encoding import ASSET, NO_CLASS, UNKNOWN, Encoding
from graftwork_tabular.layout import Layout, listed
from graftwork_tabular.model import TableModel
from graftwork_tabular.outliers import NO_LIMITS
from graftwork_tabular.reading import Learned, Table, read_features
from graftwork_tabular.sample import write_sample
from graftwork_tabular.settings import ReadingOptions, TabularSettings
from graftwork_tabular.spreadsheet import csv_line

log = logging.getLogger("graftwork")

_ROWS_AT_ONCE = 1024


class Tabular(Task):
    Settings = TabularSettings
    PredictOptions = EvaluateOptions = ReadingOptions
    settings: TabularSettings
    defaults = {
        "train.epochs": 50,
        "train.batch_size": 64,
        "train.holdout": 0.1,
        "train.precision": "fp32",  # bf16 would round the inputs to three digits, and gains nothing at this size
        "optimizer.lr": 2e-3,
        "schedule": "cosine",
    }
    prepared_by = ("max_length",)  # the other settings reach `prepare` through the examples and the assets
    formats = """
        One table: CSV, TSV, JSON, JSON lines, Parquet, or a Hugging Face dataset on disk.
        task.header names the columns of a table that has no header.
        task.target names the column to predict. The others are numbers, categories, texts or dates,
        as their cells show or task.kinds says. A column `split` may hold train, val or test.
    """

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        self._first_file: Learned | None = None
        self._warned: set[str] = set()

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding.load(self.assets)

    # Data

    def read(self, source: Source) -> Iterator[Example]:
        # A file of validation rows may be too small to show the columns' kinds, so it takes those of --data.
        table = Table(source, self.settings, self._learned() if ASSET in self.assets else self._first_file)
        self._first_file = self._first_file or Learned(table.layout, table.labels)
        for example in table.examples():
            if source.options is not None:
                self._warn_of_unknown(example.values["cells"], example.place)
            yield example

    def fit(self, examples: Iterable[Example]) -> None:
        def rows() -> Iterator[Mapping[str, Any]]:
            return (example.values["cells"] for example in examples)

        if ASSET in self.assets:
            encoding = Encoding.load(self.assets)
            encoding.widen_limits(rows, self.settings)
        else:
            encoding = Encoding(Layout(**next(iter(examples)).values["layout"]))
            encoding.fit_numbers(rows, self.settings)
        encoding.grow_vocabularies(rows(), self.settings)
        target = encoding.layout.target
        varies = len(encoding.classes) > 1 if encoding.layout.classifies else encoding.scales[target][1] > 0
        if not varies:
            raise UserError(
                f"The target {target} is the same in every training row, so there is nothing to learn. "
                "Add other rows, or name another column with task.target."
            )
        encoding.save(self.assets)
        vars(self).pop("encoding", None)  # clear the cached property

    def prepare(self, examples: Sequence[Example]) -> Iterator[Mapping[str, Any]]:
        for example in examples:
            cells = example.values["cells"]
            yield self.encoding.inputs(cells, self.settings.max_length) | {"target": self.encoding.target(cells)}

    def describe(self, dataset: Dataset) -> Iterator[str]:
        encoding, targets = self.encoding, dataset.column("target")
        if encoding.layout.classifies:
            counts = np.bincount(targets, minlength=len(encoding.classes))
            classes = (f"{name} ({count:,})" for name, count in zip(encoding.classes, counts, strict=True))
            yield f"Classes: {listed(classes, 12)}"
            if "val" in dataset.tables and (unseen := (dataset.tables["val"].column("target") == NO_CLASS).sum()):
                yield f"Validation rows of a class that no training row has, which count as wrong: {unseen:,}"
        else:
            yield "Target: mean {:.6g}, deviation {:.6g}".format(*encoding.scales[encoding.layout.target])
        if encoding.gaps:
            yield f"Columns with missing values: {listed(encoding.gaps)}"
        if encoding.quantiles:
            yield f"Columns with extreme values, whose ranks are inputs too: {listed(encoding.quantiles)}"
        for name, learned in (("categories", encoding.categories), ("words", encoding.words)):
            if len(ids := dataset.column(name)):
                yield f"{name.title()}: {len(learned):,} learned; {(ids == UNKNOWN).mean():.1%} of uses are too rare"
        if cut := dataset.column("cut").mean():
            yield f"Rows with a text cut to task.max_length={self.settings.max_length}: {cut:.1%}"

    def render(self, item: Item, dataset: Dataset) -> str:
        encoding = self.encoding
        names = [*encoding.scaled, *(f"{name} rank" for name in encoding.quantiles)]
        numbers = zip([*names, *(f"{name} missing" for name in encoding.gaps)], item["numbers"], strict=True)
        parts = [f"{name}={value:.2f}" for name, value in numbers]
        turns = zip(encoding.circles, item["phases"], strict=True)
        parts += [f"{name}={phase:.2f} turns" for (name, _), phase in turns if phase >= 0]
        labels = zip(encoding.layout.of_kind("category"), item["categories"], strict=True)
        parts += [f"{name}={encoding.categories[i - 1][1] if i else '?'}" for name, i in labels]
        words = np.split(item["words"], item["word_counts"].cumsum())
        texts = zip(encoding.layout.of_kind("text"), words, strict=False)

        parts += [f'{name}="{" ".join(encoding.words[i - 1] if i else "?" for i in ids[:20])}"' for name, ids in texts]
        target = encoding.classes[item["target"]] if encoding.layout.classifies else f"{item['target']:.2f}"
        return f"{listed(parts, 16)} -> {target}"

    def collate(self, items: Sequence[Item], dataset: Dataset) -> dict[str, Tensor]:
        targets = torch.from_numpy(np.array([item["target"] for item in items]))
        return _batch(items) | {"target": targets if self.encoding.layout.classifies else targets.float()}

    # Learning

    def build(self) -> TableModel:
        model = TableModel(self.encoding, self.settings)
        for layer in model.modules():
            if isinstance(layer, Layer):  # a plugin's activation may be one
                layer.before_training()
        return model

    def counts(self, batch: Mapping[str, Tensor]) -> dict[str, int]:
        if self.encoding.layout.classifies:
            return {"cross_entropy": int((batch["target"] != NO_CLASS).sum())}
        return {"squared_error": int(self._is_usual(batch["target"]).sum())}

    def loss(self, model: TableModel, batch: Mapping[str, Tensor], step: Step) -> Losses:
        scores, targets = model(batch), batch["target"]
        if self.encoding.layout.classifies:
            entropy = F.cross_entropy(scores, targets, ignore_index=NO_CLASS, reduction="sum")
            return {"cross_entropy": Sum(entropy), **collect_losses(model)}
        errors = torch.where(self._is_usual(targets), scores - targets, 0)
        return {"squared_error": Sum(errors.square().sum()), **collect_losses(model)}

    def _is_usual(self, targets: Tensor) -> Tensor:
        """Which of a regression's standardised targets are not outliers."""
        name = self.encoding.layout.target
        low, high = (self.encoding.target({name: limit}) for limit in self.encoding.limits.get(name, NO_LIMITS))
        return (low <= targets) & (targets <= high)

    def penalty(self, model: TableModel) -> Tensor | None:
        l1, l2 = self.settings.l1, self.settings.l2
        return penalty(model, "l1_l2", l1=l1, l2=l2) if l1 or l2 else None

    def evaluate(self, model: TableModel, dataset: Dataset, context: Context) -> Evaluation:
        layout, share, own = self.encoding.layout, context.share(len(dataset)), []
        for start in range(0, len(share), _ROWS_AT_ONCE):
            scores = _scores(model, [dataset[index] for index in share[start : start + _ROWS_AT_ONCE]])
            own.append((scores.argmax(1) if layout.classifies else scores).numpy())
        predicted = np.concatenate([part for parts in context.gather(own) for part in parts])
        true = dataset.column("target")
        if layout.classifies:
            return Evaluation(metrics.classification(predicted, true))
        return Evaluation(metrics.regression(predicted, true, self.encoding.scales[layout.target][1]))

    # Use

    def read_input(self, source: Source) -> Iterable[Record]:
        table = Table(source, self.settings, self._learned())
        for _ in table.inputs():  # so that every bad row is named before any is predicted
            pass
        return table.inputs()

    def predict(self, model: TableModel, rows: Sequence[Record], options: ReadingOptions) -> list[Output]:
        encoding, items = self.encoding, []
        for row, cells in zip(rows, read_features(rows, encoding.layout, self.settings, options), strict=True):
            self._warn_of_unknown(cells, row.place)
            items.append(encoding.inputs(cells, self.settings.max_length))
        scores = _scores(model, items).double()
        if not encoding.layout.classifies:
            mean, deviation = encoding.scales[encoding.layout.target]
            return [Output({"prediction": value}) for value in (scores * deviation + mean).tolist()]
        classes = encoding.classes
        return [
            Output({"prediction": classes[best], "probabilities": dict(zip(classes, probabilities, strict=True))})
            for best, probabilities in zip(scores.argmax(1).tolist(), scores.softmax(1).tolist(), strict=True)
        ]

    def format_predictions(self, results: Iterable[tuple[Record, Output]]) -> tuple[str, Iterator[str]]:
        def lines() -> Iterator[str]:
            for number, (row, output) in enumerate(results):
                shares = output.values.get("probabilities", {})
                if not number:
                    yield csv_line(["id", "prediction", *(f"probability_{name}" for name in shares)])
                yield csv_line([row.text("id"), output.values["prediction"], *(round(s, 6) for s in shares.values())])

        return "predictions.csv", lines()

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        return write_sample(folder)

    def _learned(self) -> Learned:
        encoding = self.encoding
        labels = {encoding.layout.target: list(encoding.classes)}
        for name, label in encoding.categories:
            labels.setdefault(name, []).append(label)
        return Learned(encoding.layout, labels, limits_outliers=bool(encoding.limits))

    def _warn_of_unknown(self, cells: Mapping[str, Any], place: str) -> None:
        """Warn once per column of an outlier or an unknown label, which would otherwise silently give poor results."""
        encoding, layout = self.encoding, self.encoding.layout
        for name, value in cells.items():
            if name not in self._warned and encoding.is_unusual(name, value):
                self._warned.add(name)
                if layout.kinds[name] == "category":
                    effect = "wrong" if name == layout.target else "unknown"
                    message = '%s: "%s" in %s was rare or absent in training. Such values count as %s.'
                    log.warning(message, place, value, name, effect)
                else:
                    log.warning("%s", describe_outlier(layout, name, value, place))


def _batch(items: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    names = ("numbers", "phases", "categories", "word_counts")
    arrays = {name: np.stack([item[name] for item in items]) for name in names}
    arrays["words"] = np.concatenate([item["words"] for item in items])
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _scores(model: TableModel, items: Sequence[Mapping[str, np.ndarray]]) -> Tensor:
    scores: Tensor = model(to_device(_batch(items), model.device))
    return scores.cpu()
