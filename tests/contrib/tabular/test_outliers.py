"""Placeholders, heavy tails and spoilt labels."""

import json
import math
import random

import numpy as np
import pytest

import graftwork
from graftwork import UserError
from graftwork_tabular.outliers import NumberSample

SMALL = {"task.hidden": [16], "task.dropout": 0, "optimizer.lr": 0.03, "train.evaluate_every": 0, "train.steps": 40}


def write(path, rows):
    path.write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in rows))
    return path


def train(folder, rows, **settings):
    return graftwork.train("tabular", write(folder / "t.csv", rows), out=folder / "run", settings=SMALL | settings)


def predicted(run, values):
    return [output.values["prediction"] for output in run.predict([{"x": x} for x in values])]


def ages(count):
    return random.Random(count).choices(range(18, 80), k=count)


@pytest.mark.parametrize(("placeholder", "count"), [(99999999, 1), (-1e30, 3), (99999999, 120)])
def test_a_placeholder_does_not_flatten_its_column_and_its_row_is_named(placeholder, count, tmp_path, capsys):
    rows = [(age, "old" if age > 48 else "young") for age in ages(400)]
    rows[5 : 5 + count] = [(placeholder, label) for _, label in rows[5 : 5 + count]]
    run = train(tmp_path, rows)
    assert f"t.csv:7: {placeholder:.15g} in x is far from the usual values" in capsys.readouterr().err
    assert predicted(run, [20, 30, 40, 57, 65, 75]) == ["young"] * 3 + ["old"] * 3
    assert predicted(run, [placeholder])
    assert "row 1: " in capsys.readouterr().err


def test_heavy_tailed_counts_are_told_apart(tmp_path):
    chance = random.Random(0)
    counts = [int(chance.lognormvariate(4, 4)) for _ in range(600)]
    labels = ["many" if count > 50 else "few" for count in counts]
    run = train(tmp_path, zip(counts[:400], labels, strict=False))
    assert np.mean(np.array(predicted(run, counts[400:])) == labels[400:]) > 0.95


def test_a_placeholder_in_a_numeric_target_stays_out_of_the_loss(tmp_path, capsys):
    rows = [(age, 2.5 * age) for age in ages(400)]
    rows[5:45] = [(age, 99999999) for age, _ in rows[5:45]]
    run = train(tmp_path, rows)
    assert "t.csv:7: 99999999 in y is far from the usual values" in capsys.readouterr().err
    assert predicted(run, [30, 70]) == pytest.approx([75, 175], rel=0.05)


def test_a_second_cluster_of_targets_is_learned(tmp_path, capsys):
    run = train(tmp_path, [(age, 0 if age < 35 else 1000 + age / 2) for age in ages(400)])
    assert "far from" not in capsys.readouterr().err
    assert predicted(run, [20, 70]) == pytest.approx([0, 1035], abs=150)


def test_the_setting_keeps_outliers_in_the_statistics(tmp_path):
    values = [*ages(40), 99999999]
    settings = {"task.limit_outliers": False, "train.steps": 0, "train.holdout": 0}
    run = train(tmp_path, [(value, number % 2) for number, value in enumerate(values)], **settings)
    np.testing.assert_allclose(run.task.encoding.scales["x"], [np.mean(values), np.std(values)])


def test_an_outlier_between_the_sampled_rows_is_found(monkeypatch):
    monkeypatch.setattr("graftwork_tabular.outliers._MAX_ROWS", 100)
    sample = NumberSample(["x"], "y")
    for number, age in enumerate(ages(1000)):
        sample.add({"x": 1e9 if number == 501 else age}, f"row {number}")
    assert len(sample.columns()[0]) < 100
    assert list(sample.outliers()) == [("x", 1e9, "row 501")]


@pytest.mark.parametrize("label", ["inf", "-Infinity", "#DIV/0!"])
def test_a_failed_calculation_is_no_class(label, tmp_path):
    rows = [(number, number % 2) for number in range(40)]
    rows[5] = (5, label)
    with pytest.raises(UserError, match=f't.csv:7: "{label}" in the target y is not a class'):
        train(tmp_path, rows)


def test_a_typed_infinity_is_no_class_and_can_be_skipped(tmp_path):
    rows = [{"x": number, "y": math.inf if number == 5 else number % 2} for number in range(40)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = graftwork.train("tabular", tmp_path / "t.jsonl", out=tmp_path / "run", skip_bad=True, settings=SMALL)
    assert run.task.encoding.classes == ["0", "1"]


def test_a_lone_number_among_labels_is_named(tmp_path, capsys):
    train(tmp_path, [(number, 99 if number == 5 else number % 2) for number in range(80)], **{"train.steps": 0})
    assert 't.csv:7: "99" in the target y occurs only here' in capsys.readouterr().err


def test_a_link_that_is_skipped_does_not_decide_the_columns_kinds(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"x": range(30), "y": range(30)})
    features = json.dumps({"info": {"features": {"y": {"_type": "ClassLabel"}}}})
    pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": features}), tmp_path / "outside.parquet")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train-00000.parquet").symlink_to(tmp_path / "outside.parquet")
    pyarrow.parquet.write_table(table, tmp_path / "data" / "train-00001.parquet")
    assert any(fact.startswith("Target: mean") for fact in graftwork.check("tabular", tmp_path / "data")["facts"])
