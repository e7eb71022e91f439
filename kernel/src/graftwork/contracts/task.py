"""What a task implements."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graftwork.contracts.exporter import Exporter
from graftwork.contracts.stateful import Stateful
from graftwork.contracts.step import Context, Step
from graftwork.contracts.values import Base, Evaluation, Group, Imported, Losses, Monitor, Output, Sample
from graftwork.contracts.weights import load_grown
from graftwork.data.records import Record
from graftwork.data.source import Example, Source
from graftwork.data.store import Dataset, Item
from graftwork.errors import Problem, UserError
from graftwork.run.assets import Assets
from graftwork.settings import schema as _settings


class Task(Stateful, ABC):
    """Defines the data, the model and the loss. Implement `read`, `build` and `loss`; the rest have defaults.

    The constructor must be cheap and must not need `fit` to have run: load tokenizers and the like
    on first use (`functools.cached_property`). Raise `UserError` for whatever the user can fix.
    """

    # Every task writes these three

    @abstractmethod
    def read(self, source: Source) -> Iterable[Example]:
        """Yield examples, and pass bad rows to `source.reject`. This must work without the base model and assets."""

    @abstractmethod
    def build(self) -> nn.Module:
        """Make the fp32 model, on the CPU, from settings, assets and `self.base`, grown to fit the assets."""

    @abstractmethod
    def loss(self, model: Any, batch: Any, step: Step) -> Losses:
        """Return per-example losses or sums, never a mean. The batch is on the device. Validation calls this too."""

    # What it is given, and what users can set

    Settings: ClassVar[type[_settings.Settings]] = _settings.Settings
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of any group that suit the task: `{"optimizer.lr": 1e-4, "schedule": "linear"}`."""
    adapter_defaults: ClassVar[Mapping[str, Any]] = {}
    """Overrides `defaults` when an adapter is chosen, usually with a higher learning rate. A preset overrides it."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    formats: ClassVar[str] = ""
    """The data that `read` takes, for `graftwork show`."""
    device: torch.device = torch.device("cpu")
    """This process's device, for other models that the task runs, such as a codec in `prepare`."""

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        self.settings = settings
        self.assets = assets
        self.base = base

    def defaults_for(self, examples: Iterable[Example]) -> Mapping[str, Any]:
        """Overrides `defaults` for these training examples. They are already read, so it cannot affect `read`."""
        return {}

    # To tokenize, compute features or learn a vocabulary before step 1

    prepared_by: ClassVar[Sequence[str] | None] = None
    """The settings that affect `prepare`'s result, and so belong in its cache key. By default, all do."""

    def fit(self, examples: Iterable[Example]) -> None:
        """Store in `self.assets` what is learned from the training examples before step 1.

        Called once per run; `examples` can be iterated repeatedly. If `--base` is a run, its
        assets are already there: append to vocabularies, and keep statistics.
        """

    def prepare(self, examples: Sequence[Example]) -> Iterable[Mapping[str, Any] | Problem]:
        """Preprocess a chunk of examples.

        For each, yield a `Problem`, or a dict of numbers, text and arrays whose first axis may vary in length.
        """
        return [example.values for example in examples]

    def describe(self, dataset: Dataset) -> Iterable[str]:
        """Facts about the prepared training data, printed before step 1, such as how much was truncated."""
        return ()

    def render(self, item: Item, dataset: Dataset) -> str:
        """An item as the model sees it, for `graftwork check`."""
        with np.printoptions(threshold=12, precision=3):
            return "  ".join(f"{key}={value}" for key, value in item.items())

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        """Raise `UserError` if nothing can be learned from this data at this batch size."""

    # To shape the batches, or average the loss over something other than examples

    coupled: ClassVar[bool] = False
    """Whether an example's loss depends on the others in its batch. If so, `loss` gets its process's
    whole share, and uses `step.chunked` and `step.gather`."""

    def augment(self, item: Item, generator: torch.Generator) -> Mapping[str, Any]:
        """Return a randomly augmented training example.

        `generator` and the global generators are seeded from the example and the step.
        """
        return item

    def collate(self, items: Sequence[Item], dataset: Dataset) -> Any:
        """Make a batch, on the CPU. Leave random draws to `augment`. By default a dict of stacked fields."""
        return {key: _stack([item[key] for item in items], key) for key in items[0]}

    def counts(self, batch: Any) -> Mapping[str, int]:
        """For a loss averaged over something other than examples, such as tokens, return how many the batch has.

        The keys are names of loss terms, and must be the same for every batch.
        """
        return {}

    def lengths(self, dataset: Dataset) -> np.ndarray:
        """The cost of each item, used to divide a batch evenly. By default, the length of its longest array."""
        return dataset.lengths()

    def shared_work(self, dataset: Dataset) -> np.ndarray | None:
        """A key for each item, equal for those that cost less in one batch than apart; see `train.group_size`."""
        return None

    # To report metrics, and choose the best checkpoint by one

    EvaluateOptions: ClassVar[type[_settings.Settings]] = _settings.Settings
    monitor: Monitor = Monitor()
    checks_monitor: ClassVar[bool] = False
    """Whether the task itself refuses a wrong monitor before step 1. If not, the kernel evaluates once to check it."""

    main_metrics: ClassVar[Sequence[str]] = ()
    """The suffixes of the metrics that `graftwork evaluate` prints without `--all`. By default it prints all.
    With these, it also computes the loss only on a sample."""

    def evaluate(self, model: Any, dataset: Dataset, context: Context) -> Evaluation:
        """Metrics beyond the losses. Called in every process; the first process's result counts."""
        return Evaluation()

    def monitor_for(self, validation: Dataset) -> Monitor:
        """Choose the monitor when the metrics that `evaluate` returns depend on the data. By default, `monitor`."""
        return self.monitor

    def summarise(self, validation: Dataset, metrics: Mapping[str, float]) -> Iterable[str]:
        """Lines to print when training ends, given the best checkpoint's metrics. Called in the first process only."""
        return ()

    # To predict, serve and export

    PredictOptions: ClassVar[type[_settings.Settings]] = _settings.Settings
    output: ClassVar[Literal["values", "embedding", "score", "audio"]] = "values"
    """`embedding`: outputs have `values["embedding"]`. `audio`: they have `files[".wav"]`.
    `score`: a row is a `query` and a `document`, and its output has `values["score"]`, from 0 to 1."""
    file_fields: ClassVar[Sequence[str]] = ()
    """Fields of a row that `predict` opens as files. A server takes audio or images in them, and no paths."""

    def predict(self, model: Any, rows: Sequence[Record], options: Any) -> Iterable[Output]:
        """Return one output per row, in order, each independent of the other rows.

        `--text` arrives as the field `text`.
        """
        raise UserError(f"{type(self).__name__} does not predict. Use `graftwork evaluate` on its runs.")

    def speed_up_predict(self, model: Any) -> None:
        """Rearrange a copy of the model that only `predict` will use, for example by joining its matrices.

        It is on the device, and autocast is set as it will be in `predict`.
        """

    def read_input(self, source: Source) -> Iterable[Record]:
        """The rows of `predict --input`. Reject bad ones before returning, so that nothing is half predicted."""
        return source._rows_to_predict()

    def format_predictions(self, results: Iterable[tuple[Record, Output]]) -> tuple[str, Iterator[str]]:
        """A file name and its lines, for the outputs' values. By default JSON lines."""
        lines = (
            json.dumps({"id": row.text("id"), **output.values}, ensure_ascii=False) + "\n" for row, output in results
        )
        return "predictions.jsonl", lines

    def split_row(self, row: Record, options: Any) -> Sequence[Mapping[str, Any]]:
        """Split a row into shorter rows whose audio can be concatenated, so that a server can stream it.

        Raise `UserError` if `predict` would refuse any of them. It may be called while `predict` runs.
        """
        return [row]

    def exporters(self) -> Mapping[str, Exporter]:
        """The formats of `graftwork export`."""
        return {}

    # To start from a pretrained model or an earlier run, and take adapters

    needs_base: ClassVar[bool] = False
    bases: ClassVar[Sequence[str]] = ()
    """The other tasks whose runs it can start from. Their assets are copied, and `load_base` gets their weights."""

    @classmethod
    def pin_base(cls, name: str) -> str:
        """Return the current revision of a `--base` that is a hub name and not a path."""
        raise UserError(f"--base {name}: there is no such file or folder. Check the path; this task takes no hub name.")

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported | None:
        """Convert another trainer's checkpoint, once. `None` leaves a folder to `build`, as `self.base`."""
        return None

    def load_base(self, model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        """Load an earlier run's or an imported checkpoint's weights; return the new parameters, as `fresh` does.

        By default, missing parameters are newly initialised, and so are the rows by which one has grown.
        """
        return load_grown(model, weights)

    def fresh(self, model: nn.Module) -> Mapping[str, int]:
        """The newly initialised parameters, each with its first new row, or 0 if all of it is new.

        They always train and are always saved, whatever the adapter.
        """
        return {}

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        """The names, or name suffixes, of the layers that an adapter targets by default."""
        return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """The repeated blocks, for sharding and recomputing. By default what the outer `ModuleList`s hold."""
        for child in model.children():
            if isinstance(child, parametrize.ParametrizationList):
                continue
            if isinstance(child, nn.ModuleList):
                for block in child:
                    yield from block if isinstance(block, nn.ModuleList) else [block]
            else:
                yield from Task.blocks(self, child)

    # For training that is more than one loss and one optimizer

    def parameter_groups(self, model: nn.Module) -> Iterable[Group]:
        """Groups of parameters with their own learning rate or weight decay."""
        return ()

    def phases(self, model: nn.Module) -> Mapping[str, Iterable[nn.Parameter] | Group]:
        """Sets of parameters with an optimizer each, updated in this order within a step.

        `loss` is called for each, with `step.phase`, and trains that set alone. A phase that returns `{}` is skipped.
        """
        return {}

    def references(self) -> Mapping[str, nn.Module]:
        """Frozen models for `step.references`, never adapted, saved or exported.

        Here `self.build()` gives the model that training starts from, with a base run's weights.
        """
        return {}

    def penalty(self, model: Any) -> Tensor | None:
        """A regularization term on the weights, added to the loss once per step."""
        return None

    def after_step(self, model: Any, step: Step) -> None:
        """Called in every process after the update, without gradients.

        Use it to clamp weights, or to update an EMA teacher that is part of the model.
        """

    def before_epoch(self, model: Any, dataset: Dataset, context: Context) -> Mapping[str, Tensor]:
        """Tensors for the coming epoch (mined negatives), which `collate` finds in `dataset.shared`.

        Called in every process, in eval mode; the first process's result is shared and checkpointed.
        It may freeze and unfreeze weights: each step trains those that require a gradient at that time.
        """
        return {}

    # For `graftwork demo` and the conformance kit

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        """Write sample data, always the same, into the empty `folder`: for the demo and the conformance kit."""
        raise UserError(f"{cls.__name__} has no sample data. Train it on yours with `graftwork train`.")

    def demonstrate(self, run: Any, sample: Sample) -> Iterable[str]:
        """Lines that end the demo, given its `Run`. If there are none, the kernel predicts the sample's rows."""
        return ()


def _stack(values: list[Any], key: str) -> Any:
    if isinstance(values[0], str):
        return values
    try:
        stacked = torch.from_numpy(np.array(values))
    except ValueError:
        cause = f'The field "{key}" differs in length between examples. Write `collate`; see graftwork.pack.'
        raise UserError(cause) from None
    return stacked.float() if stacked.is_floating_point() else stacked
