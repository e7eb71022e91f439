"""Lightning's callbacks: which of them become settings, which are refused, and the state of those that run."""

from __future__ import annotations

import copy
import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from graftwork import UserError
from graftwork_lightning.refusals import package_of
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


def is_a(callback: Any, name: str, module: Any) -> bool:
    """Whether it is an instance of the class with this name in the `callbacks` of the module's package."""
    return isinstance(callback, getattr(importlib.import_module(f"{package_of(module)}.callbacks"), name))


def separate(given: Any, module: Any) -> tuple[list[Any], list[Any]]:
    """Lightning's callbacks, and the functions of a graftwork event."""
    given = list(given) if isinstance(given, Iterable) else [given]
    lightnings = [callback for callback in given if is_a(callback, "Callback", module)]
    functions = [callback for callback in given if not is_a(callback, "Callback", module)]
    for function in functions:
        if isinstance(function, type) or not callable(function):
            name = f"the class {function.__name__}" if isinstance(function, type) else type(function).__name__
            raise UserError(
                f"{name} is neither a function of an event nor an instance of {package_of(module)}.Callback. "
                f"Create callbacks from {package_of(module)}, the package that the module comes from.",
                place="callbacks",
            )
    return lightnings, functions


def those_that_run(callbacks: Sequence[Any], module: Any) -> list[Any]:
    """The kernel saves the checkpoints and shows the progress."""
    for callback in callbacks:
        for name, cause in _REFUSED.items():
            if is_a(callback, name, module):
                raise UserError(f"{type(callback).__name__} is not supported: {cause}.", place="callbacks")
    replaced = ("ModelCheckpoint", "ProgressBar")
    return [callback for callback in callbacks if not any(is_a(callback, name, module) for name in replaced)]


def stoppers(callbacks: Sequence[Any], module: Any) -> list[Any]:
    return [callback for callback in callbacks if is_a(callback, "EarlyStopping", module)]


def as_settings(callbacks: Sequence[Any], module: Any, steps_per_epoch: int) -> dict[str, dict[str, Any]]:
    """The settings, by group, that `ModelCheckpoint` and `EarlyStopping` stand for."""
    savers = [callback for callback in callbacks if is_a(callback, "ModelCheckpoint", module)]
    train: dict[str, Any] = {}
    for saver in savers:
        if steps := saver._every_n_train_steps or saver.every_n_epochs * steps_per_epoch:
            train["checkpoint_every"] = min(steps, train.get("checkpoint_every", steps))
        if saver._train_time_interval:
            train["checkpoint_minutes"] = saver._train_time_interval.total_seconds() / 60
        if saver.save_top_k not in (0, 1):
            train["keep"] = sys.maxsize if saver.save_top_k == -1 else saver.save_top_k

    # Monitoring the step or the epoch keeps the latest checkpoints, as the kernel does anyway.
    monitoring = [saver for saver in savers if saver.monitor not in (None, "step", "epoch")]
    # EarlyStopping may also watch a training metric, which cannot pick the best checkpoint.
    monitoring += [stopper for stopper in stoppers(callbacks, module) if "val" in stopper.monitor]
    task = {"monitor": monitoring[0].monitor, "mode": monitoring[0].mode} if monitoring else {}
    return {"train": train, "task": task}


def by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Each is named by its `state_key`, with a number if an earlier one has the same key."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        key = callback.state_key
        counts[key] += 1
        named[key if counts[key] == 1 else f"{key}[{counts[key]}]"] = callback
    return named


def without_state_dict(callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The user's callbacks that do not say what their state is. Their numbers, text and tensors are saved."""
    return {
        f"callbacks.{name}": callback
        for name, callback in callbacks.items()
        if type(callback).state_dict.__qualname__ == "Callback.state_dict"
        and not type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))
    }


@contextmanager
def keeping_states(callbacks: Sequence[Any]) -> Iterator[None]:
    """On leaving, give the callbacks back the states that they had on entering."""
    states = [tree_map(_copy, callback.state_dict()) for callback in callbacks]
    yield
    for callback, state in zip(callbacks, states, strict=True):
        if digest(callback.state_dict()) != digest(state):
            callback.load_state_dict(state)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
