"""Quality of `tabular` at its defaults, beside scikit-learn's MLP on the same splits of two bundled tables.

The MLP gets standardised inputs (and targets), which it needs. It is run both at its defaults and with early
stopping on a tenth of the training rows, as `tabular` has.
"""

import argparse
import csv
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets, metrics
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import graftwork


def ours(names, inputs, targets, test_inputs, seed):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "train.csv"
        with data.open("w", newline="") as file:
            csv.writer(file).writerows([[*names, "target"], *np.column_stack([inputs, targets]).tolist()])
        run = graftwork.train("tabular", data, out=Path(folder) / "run", settings={"train.seed": seed})
        outputs = run.predict([dict(zip(names, row, strict=True)) for row in test_inputs.tolist()])
    return [float(output.values["prediction"]) for output in outputs]


def peer(classifies, **options):
    if classifies:
        return make_pipeline(StandardScaler(), MLPClassifier(**options))
    return TransformedTargetRegressor(
        make_pipeline(StandardScaler(), MLPRegressor(**options)), transformer=StandardScaler()
    )


def compare(title, table, classifies, splits):
    score = metrics.accuracy_score if classifies else metrics.r2_score
    scores = {}
    for seed in range(splits):
        inputs, test_inputs, targets, test_targets = train_test_split(
            table.data, table.target, test_size=0.25, random_state=seed, stratify=table.target if classifies else None
        )
        predictions = {
            name: peer(classifies, random_state=seed, early_stopping=early).fit(inputs, targets).predict(test_inputs)
            for name, early in (("scikit-learn MLP", False), ("the same, stopped early", True))
        }
        predictions["graftwork tabular"] = ours(table.feature_names, inputs, targets, test_inputs, seed)
        for name, predicted in predictions.items():
            scores.setdefault(name, []).append(score(test_targets, predicted))
    print(f"\n{title}, on a quarter of the rows, {splits} splits")
    for name, values in scores.items():
        print(f"  {name:<26}{np.mean(values):.3f}  ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--splits", type=int, default=5)
    splits = arguments.parse_args().splits
    warnings.simplefilter("ignore", ConvergenceWarning)
    logging.disable(logging.INFO)
    compare("digits: accuracy", datasets.load_digits(), True, splits)
    compare("diabetes: R²", datasets.load_diabetes(scaled=False), False, splits)
