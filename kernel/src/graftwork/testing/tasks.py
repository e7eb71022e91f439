"""The contract of a task."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import graftwork
from graftwork.contracts.step import Step
from graftwork.contracts.task import Output, Sample
from graftwork.data import cache
from graftwork.data.batches import divide
from graftwork.distributed.world import World
from graftwork.model.job import Job, make_device
from graftwork.settings.layers import Overrides, to_layer
from graftwork.testing.rules import Broken, check_offer, check_resume, require_close, rule, workshop
from graftwork.training import preparation
from graftwork.training.learner import Learner
from graftwork.training.memory import has_batch_norm
from graftwork.training.objective import MicroBatch
from graftwork.training.request import Request, resolve
from graftwork.training.step import accumulate, take_step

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
    with workshop() as folder:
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
        preparation.fit(job, reading, folder / "inherited", device)
        dataset = cache.open_prepared(preparation.prepare_for_training(job, reading, False, device)[0])["train"]
    with device.session(0, 1, "fp32"):
        with rule("it trains"):
            learner = Learner(job, device, dataset, World(torch.device("cpu")))
            # From the shortest to the longest, so that a mistake about lengths shows.
            batch = np.argsort(learner.lengths, kind="stable")[
                np.unique(np.linspace(0, len(dataset) - 1, _EXAMPLES).astype(int))
            ]
            before = _loss(learner, batch)
            for number in range(1, _STEPS + 1):  # first, since layers that start at zero hide what lies behind them
                take_step(learner, number, batch, min(1.0, number / 4))
        with rule("the loss falls"):
            if not (after := _loss(learner, batch)) < before:
                raise Broken(f"it went from {before:.4g} to {after:.4g} in {_STEPS} steps on the same examples")
        with rule("every trainable weight gets a gradient"):
            unused = set(learner.parameters)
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


def _terms(learner: Learner, indices: Sequence[int]) -> dict[str, Tensor]:
    """Each term's sum, in eval mode."""
    micro, training = MicroBatch(learner.task, learner.dataset, 0, 0, indices), learner.model.training
    learner.device.seed(0)
    with torch.no_grad():
        learner.model.eval()
        terms = learner.objective.terms(micro, Step(0, 0, indices, None, learner.world, learner.device))
    learner.model.train(training)
    return {
        name: term.value * term.weight / max(1, micro.counts.get(name, len(indices))) for name, term in terms.items()
    }


def _loss(learner: Learner, batch: np.ndarray) -> float:
    return float(sum(_terms(learner, batch.tolist()).values()))


def _check_neighbours(learner: Learner, batch: np.ndarray) -> None:
    """The same examples in another order have other neighbours, and the same counts."""
    require_close(_terms(learner, batch.tolist()), _terms(learner, np.roll(batch[::-1], 2).tolist()), tolerance=1e-4)


def _gradients(learner: Learner, batch: np.ndarray, size: int | None) -> dict[str, Tensor]:
    """Of the parameters that the backward pass reaches."""
    learner.settings = learner.settings.model_copy(update={"micro_batch_size": size})
    accumulate(learner, 1, batch)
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
