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
from graftwork.compose import Overrides, to_layer
from graftwork.data import cache
from graftwork.data.batches import divide
from graftwork.engine import cluster
from graftwork.engine.context import Step
from graftwork.engine.job import Job, make_device
from graftwork.engine.objective import MicroBatch
from graftwork.engine.parent import Request
from graftwork.engine.step import Learner
from graftwork.task import Output, Sample
from graftwork.testing.rules import Broken, check_offer, check_resume, require_close, rule, workshop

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
        given = {".".join(entry.key): entry.value for layer in (sample.settings, settings) for entry in to_layer(layer)}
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
        reading = job.read(request.data, None, folder)
        job = Job(job.config, job.base, folder / "assets")
        device = make_device(job.config)
        job.fit(reading, folder / "inherited", device)
        dataset = cache.open_prepared(job.prepare_for_training(reading, skip_bad=False)[0])["train"]
    with cluster.join(cluster.Seat(), device, job.config) as world:
        with rule("it trains"):
            learner = Learner(job.config, job.task(), device, dataset, cluster.Seat(), world)
            # From the shortest to the longest, so that a mistake about lengths shows.
            batch = np.argsort(learner.lengths, kind="stable")[
                np.unique(np.linspace(0, len(dataset) - 1, _EXAMPLES).astype(int))
            ]
            before = _loss(learner, batch)
            for number in range(1, _STEPS + 1):  # first, since layers that start at zero hide what lies behind them
                learner.step(number, batch, min(1.0, number / 4))
        with rule("the loss falls"):
            if not (after := _loss(learner, batch)) < before:
                raise Broken(f"it went from {before:.4g} to {after:.4g} in {_STEPS} steps on the same examples")
        with rule("every trainable weight gets a gradient"):
            unused = set(learner.strategy.parameters)
            for part in [batch, *divide(np.arange(len(dataset))[:64], 0, 1, 8)]:  # some serve only some examples
                unused -= set(_gradients(learner, part, None) if unused else ())
            if unused:
                raise Broken(f"{min(unused)} gets none")
        learner.model.train(
            not any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in learner.model.modules())
        )
        with rule("an example does not depend on its neighbours"):
            if not learner.task.coupled:
                _check_neighbours(learner, batch)
        with rule("micro-batches do not change the gradient"):
            require_close(_gradients(learner, batch, None), _gradients(learner, batch, 2), tolerance=1e-3)


def _terms(learner: Learner, indices: Sequence[int]) -> dict[str, Tensor]:
    """Each term's sum, in eval mode."""
    micro, training = MicroBatch(learner.task, learner.dataset, indices), learner.model.training
    learner.device.seed(0)
    with torch.no_grad():
        learner.model.eval()
        terms = learner.objective.terms(micro, Step(0, 0, indices, None, learner.world), learner.world.device)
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
    kept, learner.micro_batch_size = learner.micro_batch_size, size
    learner.accumulate(1, batch)
    learner.micro_batch_size = kept
    gradients = {name: p.grad.clone() for name, p in learner.strategy.parameters.items() if p.grad is not None}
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
