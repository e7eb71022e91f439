"""Lightning's callbacks: which become settings, which are refused, and how the state of the others is kept."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from graftwork import UserError
from graftwork_lightning.values import digest

_AVERAGING = "the run would not store the averaged weights. Keep the average in a frozen layer of the module"
_REFUSED = {
    "BatchSizeFinder": "it runs a training loop of its own. Find the batch size with Lightning's Tuner first",
    "LearningRateFinder": "it runs a training loop of its own. Find the learning rate with Lightning's Tuner first",
    "GradientAccumulationScheduler": "every step has the same number of batches. Set task.accumulate_grad_batches",
    "ModelPruning": "it replaces weights during training, so the run could not resume. Prune after training",
    "StochasticWeightAveraging": _AVERAGING,
    "WeightAveraging": _AVERAGING,
}


def separate(given: Any, package: Any) -> tuple[list[Any], list[Any]]:
    """Split the `callbacks` argument into Lightning's callbacks and functions that take a graftwork event."""
    lightning_callbacks, functions = [], []
    for callback in given if isinstance(given, Iterable) else [given]:
        if isinstance(callback, package.Callback):
            lightning_callbacks.append(callback)
        elif callable(callback) and not isinstance(callback, type):
            functions.append(callback)
        else:
            name = f"the class {callback.__name__}" if isinstance(callback, type) else type(callback).__name__
            raise UserError(
                f"{name} is neither a function of an event nor an instance of {package.__name__}.Callback. "
                f"Create callbacks from {package.__name__}, the package that the module comes from.",
                place="callbacks",
            )
    return lightning_callbacks, functions


def those_that_run(callbacks: Sequence[Any], package: Any) -> list[Any]:
    """Refuse unsupported callbacks, and leave out checkpointing and progress bars, which the kernel does itself."""
    classes = package.callbacks
    for callback in callbacks:
        for name, cause in _REFUSED.items():
            if isinstance(callback, getattr(classes, name)):
                raise UserError(f"{type(callback).__name__} is not supported: {cause}.", place="callbacks")
    return [each for each in callbacks if not isinstance(each, classes.ModelCheckpoint | classes.ProgressBar)]


def checkpoint_settings(savers: Sequence[Any], steps_per_epoch: int) -> dict[str, Any]:
    """The `train` settings that are equivalent to these `ModelCheckpoint` callbacks."""
    train: dict[str, Any] = {}
    for saver in savers:
        if steps := saver._every_n_train_steps or saver.every_n_epochs * steps_per_epoch:
            train["checkpoint_every"] = min(steps, train.get("checkpoint_every", steps))
        if saver._train_time_interval:
            train["checkpoint_minutes"] = saver._train_time_interval.total_seconds() / 60
        if saver.save_top_k not in (0, 1):
            train["keep"] = sys.maxsize if saver.save_top_k == -1 else saver.save_top_k
    return train


def by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """The callbacks by their `state_key`. A number is appended where an earlier callback has the same key."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        key = callback.state_key
        counts[key] += 1
        named[key if counts[key] == 1 else f"{key}[{counts[key]}]"] = callback
    return named


def without_state_dict(callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The user's callbacks that define no `state_dict`. Their number, text and tensor attributes are saved instead."""
    return {
        f"callbacks.{name}": callback
        for name, callback in callbacks.items()
        if type(callback).state_dict.__qualname__ == "Callback.state_dict"
        and not type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))
    }


@contextmanager
def keeping_states(callbacks: Sequence[Any]) -> Iterator[None]:
    """Undo whatever the block does to the callbacks' states."""
    states = [tree_map(_copy, callback.state_dict()) for callback in callbacks]
    yield
    for callback, state in zip(callbacks, states, strict=True):
        if digest(callback.state_dict()) != digest(state):
            callback.load_state_dict(state)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
