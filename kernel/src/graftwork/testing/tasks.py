"""The contract of a task."""

from __future__ import annotations

import functools
import inspect
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import graftwork
from graftwork.contracts.device import draw_from_host
from graftwork.contracts.step import Step
from graftwork.contracts.values import Output, Sample
from graftwork.contracts.weights import evaluating
from graftwork.contracts.world import World
from graftwork.model.job import Job, make_device
from graftwork.prepared import cache
from graftwork.prepared.batches import divide
from graftwork.settings.layers import Overrides, to_layer
from graftwork.testing.rules import Broken, check_offer, check_resume, require_close, rule, scratch_environment
from graftwork.testing.two_processes import check_evaluate
from graftwork.training import preparation
from graftwork.training.evaluation import all_terms
from graftwork.training.learner import Learner
from graftwork.training.micro_batches import has_batch_norm
from graftwork.training.objective import MicroBatch
from graftwork.training.request import Request, resolve
from graftwork.training.step import accumulate, fetch_work, take_step

_EXAMPLES = 5
_STEPS = 12


def check_task(
    task: str | type[graftwork.Task],
    *,
    data: str | Path | None = None,
    base: str | Path | None = None,
    preset: str | None = None,
    settings: Overrides | None = None,
    rows: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """Check a task, on the CPU. By default on its own `sample`; give `data` and the rest for a smaller job."""
    name = check_offer("task", task)
    with scratch_environment() as folder:
        (folder / "data").mkdir()
        with rule("it trains"):
            sample = Sample(Path(data)) if data else graftwork.component("task", name).sample(folder / "data")
        given = {entry.name: entry.value for layer in (sample.settings, settings) for entry in to_layer(layer)}
        given = {key: value for key, value in given.items() if key not in ("train.epochs", "train.minutes")}
        given |= {"device": "cpu", "train.precision": "fp32", "train.batch_size": _EXAMPLES, "train.steps": _STEPS}
        base, preset = str(base) if base else sample.base, preset or sample.preset

        without_dropout = (
            {"task.dropout": 0} if "dropout" in graftwork.component("task", name).Settings.model_fields else {}
        )
        _check_learning(
            Request(name, sample.data, None, base, preset, [to_layer(given | without_dropout)], False), folder
        )
        run = check_resume(name, folder, {"data": sample.data, "base": base, "preset": preset}, given)
        _check_use(run, sample.rows if rows is None else rows, folder)


def _check_learning(request: Request, folder: Path) -> None:
    with rule("it trains"):
        job = request.job(folder / "inherited")
        reading = preparation.read(job, request.data, None, folder)
        device = make_device(job.config)
        job = Job(resolve(job.config, device), job.base, folder / "assets")
        with _watching_fit(graftwork.component("task", request.task)) as kept_on_self:
            preparation.fit(job, reading, folder / "inherited", device)
    with rule("what `fit` learns is in the assets"):
        _check_fit(job.task(), kept_on_self)
    with rule("it trains"):
        dataset = cache.open_prepared(preparation.prepare_for_training(job, reading, False, device)[0])["train"]
    with device.session(0, 1, "fp32"):
        with rule("it trains"):
            learner = Learner(job, device, dataset, World(torch.device("cpu")))
            # From the shortest to the longest, so that a mistake about lengths shows.
            batch = np.argsort(learner.lengths, kind="stable")[
                np.unique(np.linspace(0, len(dataset) - 1, _EXAMPLES).astype(int))
            ]
            _terms(learner, batch.tolist())
        with rule("every layer belongs to the model"):
            _check_layers(learner.model)
        with rule("`collate` draws nothing"):
            _check_collate(learner, batch)
        _check_descent(learner, batch)  # first, since layers that start at zero hide what lies behind them
        with rule("every trainable weight gets a gradient"):
            unused = {name for name, parameter in learner.parameters.items() if parameter.requires_grad}
            for part in [batch, *divide(np.arange(len(dataset))[:64], 0, 1, 8)]:  # some serve only some examples
                unused -= set(_gradients(learner, part, None) if unused else ())
            if unused:
                raise Broken(f"{min(unused)} gets none")
        learner.model.train(not has_batch_norm(learner.model))
        with rule("an example does not depend on its neighbours"):
            if not learner.task.coupled:
                _check_neighbours(learner, batch)
        with rule("micro-batches do not change the gradient"):
            require_close(_gradients(learner, batch, None), _gradients(learner, batch, 2), tolerance=1e-3)


@contextmanager
def _watching_fit(task: type[graftwork.Task]) -> Iterator[dict[str, Any]]:
    """Yields the attributes that `fit` leaves on its instance."""
    left, fit = dict[str, Any](), task.fit

    def watched(self: graftwork.Task, examples: Any) -> None:
        fit(self, examples)
        left.update(vars(self))

    with mock.patch.object(task, "fit", watched):
        yield left


def _check_fit(other: graftwork.Task, left: Mapping[str, Any]) -> None:
    """`other` is a separate instance, like the one that trains."""
    methods = [value for name, value in inspect.getmembers_static(type(other)) if name not in ("fit", "__init__")]
    used = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    for name in sorted(used & left.keys() - {"assets", "settings", "base", "device"}):
        is_plain = isinstance(
            left[name], int | float | str | list | tuple | dict | set | np.ndarray | np.generic | Tensor
        )
        is_cached = isinstance(inspect.getattr_static(type(other), name, None), functools.cached_property)
        if not hasattr(other, name) or (is_plain and not is_cached and repr(getattr(other, name)) != repr(left[name])):
            raise Broken(f"`fit` sets self.{name}, which the task that trains does not have")


def _check_layers(model: torch.nn.Module) -> None:
    known = set(model.parameters())
    for prefix, module in model.named_modules():
        for name, held in vars(module).items():
            if isinstance(held, list | tuple | set | dict) and not name.startswith(("_modules", "_parameters")):
                for entry in held.values() if isinstance(held, dict) else held:
                    weights = entry.parameters() if isinstance(entry, torch.nn.Module) else [entry]
                    if any(isinstance(w, torch.nn.Parameter) and w.requires_grad and w not in known for w in weights):
                        raise Broken(f"{prefix or 'model'}.{name} is a {type(held).__name__} that holds weights")


def _check_collate(learner: Learner, batch: np.ndarray) -> None:
    """With `augment`, `collate` may use the global generators, since it then never runs beside the model."""
    if not learner.feed.augments:
        learner.device.seed(0)
        expected = draw_from_host()
        learner.device.seed(0)
        MicroBatch(learner.task, learner.dataset, 0, 1, batch.tolist())
        if draw_from_host() != expected:
            raise Broken("it moved a global generator, which dropout uses in another thread")


def _check_descent(learner: Learner, batch: np.ndarray) -> None:
    """Train each phase alone, because adversarial losses need not fall when they are trained together."""
    phases = learner.phases
    for phase in phases:
        learner.phases = [phase]
        with rule("it trains"):
            before = _loss(learner, batch, phase.name)
            for number in range(1, _STEPS + 1):
                take_step(learner, number, batch, min(1.0, number / 4))
        with rule("the loss falls"):
            if not (after := _loss(learner, batch, phase.name)) < before:
                whose = "it" if phase.name is None else f'that of "{phase.name}"'
                raise Broken(f"{whose} went from {before:.4g} to {after:.4g} in {_STEPS} steps on the same examples")
    learner.phases = phases


def _terms(learner: Learner, indices: Sequence[int]) -> dict[str, Tensor]:
    """Each term's weighted mean, in eval mode."""
    micro = MicroBatch(learner.task, learner.dataset, 0, 0, indices)
    learner.device.seed(0)
    with evaluating(learner.model):
        terms = all_terms(learner.objective, micro, Step(0, 0, indices, None, learner.world, learner.references))
    counts = {name: max(1, micro.counts.get(term.counted_as, len(indices))) for name, term in terms.items()}
    return {name: term.value * term.weight / counts[name] for name, term in terms.items()}


def _loss(learner: Learner, batch: np.ndarray, phase: str | None) -> float:
    terms = _terms(learner, batch.tolist())
    return float(sum(value for name, value in terms.items() if phase is None or name.startswith(f"{phase}/")))


def _check_neighbours(learner: Learner, batch: np.ndarray) -> None:
    """The same examples in another order have other neighbours, and the same counts."""
    require_close(_terms(learner, batch.tolist()), _terms(learner, np.roll(batch[::-1], 2).tolist()), tolerance=1e-4)


def _gradients(learner: Learner, batch: np.ndarray, size: int | None) -> dict[str, Tensor]:
    """The gradients of the parameters that the backward passes reach."""
    learner.settings = learner.settings.model_copy(update={"micro_batch_size": size, "micro_batch_tokens": None})
    work = fetch_work(learner, 1, batch)
    for phase in learner.phases:
        with learner.training_only(phase):
            accumulate(learner, phase, work)
    gradients = {name: p.grad.clone() for name, p in learner.parameters.items() if p.grad is not None}
    learner.model.zero_grad()
    return gradients


def _check_use(run: graftwork.Run, rows: Sequence[Mapping[str, Any]], folder: Path) -> None:
    predicts = type(run.task).predict is not graftwork.Task.predict
    with rule("it trains"):
        if predicts and not rows:
            raise Broken("the task predicts, but there are no rows to try. Give `Sample.rows`, or `rows=`")
        rows = [{key: _kept(value, folder) for key, value in row.items()} for row in rows]
        run.evaluate(run.manifest()["data"]["path"])
        together = _numbers(run.predict(rows)) if predicts else {}
    with rule("an example does not depend on its neighbours"):
        if predicts and run.task.output != "audio":  # sampling and phase recovery magnify any rounding
            require_close(together, _numbers([run.predict([row])[0] for row in rows]), tolerance=1e-3)
    with rule("`evaluate` gives the same on two processes"):
        if type(run.task).evaluate is not graftwork.Task.evaluate:
            check_evaluate(run.path, run.manifest()["data"]["path"])
    with rule("a moved run predicts without its data"):
        moved = shutil.move(run.path, folder / "moved")
        for gone in ("data", "cache", "assets", "stopped"):
            shutil.rmtree(folder / gone, ignore_errors=True)
        run = graftwork.load(moved, device="cpu")
        run.merged()
        if predicts:
            require_close(together, _numbers(run.predict(rows)), tolerance=1e-5)
    with rule("each export verifies"):
        for number, format in enumerate(run.task.exporters()):
            if run.adapter or format != "peft":
                run.export(format, folder / f"export-{number}")


def _kept(value: Any, folder: Path) -> Any:
    """A file that a row names is an input to predict, so it must outlive the data."""
    if isinstance(value, str | Path) and str(value).startswith(str(folder)) and os.path.isfile(value):
        return str(shutil.copy(value, tempfile.mkdtemp(dir=folder)))
    return value


def _numbers(outputs: Sequence[Output]) -> dict[str, Tensor]:
    """Outputs as tensors to compare. Of a text, that is its bytes; of a file, its length."""
    numbers = {}
    for row, output in enumerate(outputs, start=1):
        sizes = {suffix: len(content) for suffix, content in output.files.items()}
        for name, value in (sizes or output.values).items():
            try:
                numbers[f"{name} of row {row}"] = torch.tensor(value, dtype=torch.float64)
            except (TypeError, ValueError, RuntimeError):
                if isinstance(value, str):
                    numbers[f'{name} "{value}" of row {row}'] = torch.zeros(())
    return numbers
