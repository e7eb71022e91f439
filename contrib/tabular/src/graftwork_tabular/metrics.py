"""Metrics over a whole split."""

from __future__ import annotations

import numpy as np

from graftwork_tabular.encoding import NO_CLASS


def classification(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """A class that training never saw is always missed. F1 is averaged over the classes that occur or are predicted."""
    predicted, true = predicted - NO_CLASS, true - NO_CLASS  # bincount takes nothing below zero
    mentions = np.bincount(np.concatenate([predicted, true]))
    hits = np.bincount(true[predicted == true], minlength=len(mentions))
    f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
    return {"accuracy": float(hits.sum() / len(true)), "macro_f1": float(f1.mean())}


def regression(predicted: np.ndarray, true: np.ndarray, deviation: float) -> dict[str, float]:
    """The inputs are standardised, and the results are in the target's unit. R² is omitted for a constant target."""
    errors = predicted.astype(np.float64) - true
    squared = float(np.square(errors).mean())
    metrics = {"rmse": deviation * squared**0.5, "mae": deviation * float(np.abs(errors).mean())}
    if true.min() < true.max():
        metrics["r2"] = 1 - squared / float(true.var())
    return metrics
