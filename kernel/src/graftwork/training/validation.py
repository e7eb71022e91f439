"""Evaluating a model that is being trained."""

from __future__ import annotations

from graftwork.contracts.step import Context
from graftwork.contracts.values import Evaluation, Monitor
from graftwork.data.store import Dataset
from graftwork.errors import UserError, suggest
from graftwork.training.evaluation import evaluate
from graftwork.training.learner import Learner


def validate(learner: Learner, validation: Dataset, monitor: Monitor, epoch: int) -> Evaluation:
    context = Context(learner.world, epoch=epoch, options=learner.task.EvaluateOptions())
    with learner.inferring(averaged=True):
        result = evaluate(learner.objective, validation, learner.settings, context)
    if monitor.name not in result.metrics:
        hint = suggest(monitor.name, result.metrics)
        raise UserError(f'The task monitors "{monitor.name}", but validation gives no such metric. {hint}')
    return result


def require_monitor(learner: Learner, validation: Dataset) -> None:
    """Check before step 1 that the monitored metric exists. Only an evaluation shows which metrics a task gives."""
    monitor = learner.task.monitor_for(validation)
    if monitor.name != "loss" and not learner.task.checks_monitor:
        validate(learner, validation, monitor, epoch=0)
