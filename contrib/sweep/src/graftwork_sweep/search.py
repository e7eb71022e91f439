"""Optuna's search. The next trial is a function of the seed and the results so far, so nothing else is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from graftwork_sweep.axes import Axis, Choices, Interval
from graftwork_sweep.plan import Plan, Point

RANDOM_TRIALS = 5
_GUIDED_ATTEMPTS, _ATTEMPTS = 5, 300


def propose(plan: Plan, history: Sequence[tuple[Point, float]]) -> Point | None:
    """A point that has not been tried, if one can be found. In `history` lower is better, and a failure is infinite."""
    axes = dict(sorted(plan.axes.items()))
    distributions = {key: _distribution(axis) for key, axis in axes.items()}
    tried = [plan.effective(point) for point, _ in history]
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="minimize")
        for point, cost in history:
            drawn = {key: _to_optuna(axis, point[key]) for key, axis in axes.items()}
            study.add_trial(optuna.trial.create_trial(params=drawn, distributions=distributions, value=cost))
        for attempt in range(_ATTEMPTS):
            seed = hash((plan.search_seed or 0, len(history), attempt)) % 2**32  # integers hash alike in any process
            startup = RANDOM_TRIALS if attempt < _GUIDED_ATTEMPTS else _ATTEMPTS + len(history)
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
            drawn = study.ask(distributions).params
            point = {key: _from_optuna(axis, drawn[key]) for key, axis in plan.axes.items()}
            if plan.effective(point) not in tried:
                return point
    finally:
        optuna.logging.set_verbosity(verbosity)
    return None


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, Choices):
        return (
            IntDistribution(0, len(axis.values) - 1) if axis.ordered else CategoricalDistribution(sorted(axis.values))
        )
    if axis.whole:
        return IntDistribution(math.ceil(axis.low), math.floor(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _to_optuna(axis: Axis, text: str) -> Any:
    if isinstance(axis, Interval):
        return int(text) if axis.whole else float(text)
    return sorted(axis.values, key=float).index(text) if axis.ordered else text


def _from_optuna(axis: Axis, drawn: Any) -> str:
    if isinstance(axis, Interval):
        return axis.text(drawn)
    return sorted(axis.values, key=float)[drawn] if axis.ordered else str(drawn)
