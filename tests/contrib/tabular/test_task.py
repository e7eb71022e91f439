import csv
import io
import json
import random
import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.testing import assert_close

import graftwork
from graftwork import UserError
from graftwork_tabular.spreadsheet import csv_line

SMALL = {"task.hidden": [16], "task.dropout": 0, "optimizer.lr": 0.03, "train.evaluate_every": 0, "train.steps": 60}
HEADER = "id,size,zip,sold,share\n"


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def train(folder, rows, base=None, **settings):
    folder.mkdir(exist_ok=True)
    data = write(folder / "data.csv", rows)
    return graftwork.train("tabular", data, base=base, out=folder / "run", settings=SMALL | settings)


def houses(count, seed):
    chance = random.Random(seed)
    rows = []
    for _ in range(count):
        size, zone = chance.randrange(500, 2500) + 0.5, chance.choice(["007", "7", "B2"])
        sold, share = f"2024-{chance.randint(1, 12):02}-15", f"{chance.randrange(100)}%"
        rows.append({"size": size, "zip": zone, "sold": sold, "share": share, "y": 100 * size + 5e4 * (zone == "007")})
    return rows


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    return train(tmp_path_factory.mktemp("prices"), houses(200, 0))


@pytest.fixture
def predict(prices, cli, tmp_path):
    def run(text, *options):
        (tmp_path / "new.csv").write_text(text, encoding="utf-8")
        return cli("predict", prices.path, "--input", tmp_path / "new.csv", *options)

    return run


def test_regression_learns_and_its_metrics_are_scikit_learns(prices, tmp_path):
    rows = houses(50, 1)
    true, predicted = [row["y"] for row in rows], [output.values["prediction"] for output in prices.predict(rows)]
    results = prices.evaluate(write(tmp_path / "test.csv", rows))
    assert results["r2"] > 0.97
    assert results["r2"] == pytest.approx(metrics.r2_score(true, predicted), rel=1e-4)
    assert results["rmse"] == pytest.approx(metrics.root_mean_squared_error(true, predicted), rel=1e-4)
    assert results["mae"] == pytest.approx(metrics.mean_absolute_error(true, predicted), rel=1e-4)


def test_statistics_are_those_of_the_training_rows(tmp_path):
    values = [1.7e9 + 0.5, 1.7e9 + 2, None, 1.7e9 + 7]
    run = train(
        tmp_path, [{"x": x, "y": n % 2} for n, x in enumerate(values)], **{"train.steps": 0, "train.holdout": 0}
    )
    present = [value for value in values if value]
    np.testing.assert_allclose(run.task.encoding.scales["x"], [np.mean(present), np.std(present)])


@pytest.mark.parametrize(
    ("cells", "others", "settings"),
    [
        (["23", "47", "-1", "0"], ["11", "35", "12", "-12"], {"task.periods": {"x": 24}, "task.hidden": []}),
        (["2024-03-02", "2021-10-10", "2023-07-01"], ["2024-02-28", "2021-10-13", "2023-07-04"], {}),
        (["a truly good film to see", "Good!"], ["a truly bad film to see", "Bad!"], {"task.kinds": {"x": "text"}}),
        ([""], ["1", "2", "3"], {"task.activation": "swiglu", "task.initializer": "orthogonal"}),
    ],
)
def test_each_kind_of_column_carries_its_meaning(cells, others, settings, tmp_path):
    rows = [{"x": x, "y": "yes"} for x in cells] + [{"x": x, "y": "no"} for x in others]
    run = train(tmp_path, rows * 3, **settings, **{"train.holdout": 0, "train.steps": 30})
    assert [output.values["prediction"] for output in run.predict(cells + others)] == [row["y"] for row in rows]


def test_classification_metrics_with_a_class_that_training_never_saw(tmp_path, capsys):
    run = train(tmp_path, [{"x": n, "y": "abc"[n // 10]} for n in range(30)], **{"train.steps": 20})
    rows = [{"x": x, "y": y} for x, y in [(1, "a"), (2, "b"), (15, "b"), (28, "c"), (29, "new")]]
    outputs, true = [output.values for output in run.predict(rows)], [row["y"] for row in rows]
    predicted = [output["prediction"] for output in outputs]
    results = run.evaluate(write(tmp_path / "test.csv", rows))
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert results["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    shares = [list(output["probabilities"].values()) for output in outputs[:4]]
    assert results["loss"] == pytest.approx(metrics.log_loss(true[:4], shares), rel=1e-4)
    assert 'test.csv:6: "new" in y was rare or absent in training' in capsys.readouterr().err


def test_penalties_are_logged_and_shrink_the_weights(tmp_path):
    start = train(tmp_path / "start", houses(20, 0), **{"train.steps": 0})
    run = train(tmp_path, houses(20, 0), **{"task.l1": 0.1, "task.l2": 0.2, "train.steps": 5, "train.log_every": 1})
    before, after = (torch.nn.utils.parameters_to_vector(each.model.parameters()).detach() for each in (start, run))
    expected = 0.1 * before.abs().sum() + 0.2 * before.square().sum()
    assert next(iter(run.metrics()))["penalty"] == pytest.approx(expected.item(), rel=1e-5)
    assert after.norm() < 0.8 * before.norm()


def test_rows_to_predict_keep_trainings_kinds_in_any_spelling(prices, predict):
    clean = predict(HEADER + "a,1234,007,2024-02-01,25%\nb,900.5,7,2024-03-25,5%\n")
    other = predict("Offers\n\nShare;SOLD;Zip;Size;ID;y\n25 %;01/02/2024;007;1.234;a;?\n5 %;25/03/2024;7;900,5;b;\n")
    assert (other.code, other.out) == (0, clean.out)
    first = next(csv.DictReader(io.StringIO(clean.out)))
    (alone,) = prices.predict({"size": 1234, "zip": "007", "sold": "2024-02-01", "share": "25%"})
    assert float(first["prediction"]) == pytest.approx(alone.values["prediction"]) == pytest.approx(173_400, rel=0.1)


def test_one_late_cell_settles_the_spelling_of_a_long_file(predict):
    rows = ["a;1.234;7;2024-02-01;5%"] * 1030 + ["b;1234,0;7;2024-02-01;5%"]
    result = predict("\n".join([HEADER.strip().replace(",", ";"), *rows]))
    values = [float(row["prediction"]) for row in csv.DictReader(io.StringIO(result.out))]
    assert values == pytest.approx([values[-1]] * 1031)


def test_options_settle_what_is_ambiguous_under_predict_and_evaluate(prices, predict, cli, tmp_path):
    ambiguous = "id;size;zip;sold;share;y\na;1.234;7;01/02/2024;5%;123400\n"
    clean = "id;size;zip;sold;share;y\na;1234;7;2024-01-02;5%;123400\n"

    def evaluate(text, *options):
        (tmp_path / "new.csv").write_text(text)
        return cli("evaluate", prices.path, "--data", tmp_path / "new.csv", "--json", *options)

    for command in (predict, evaluate):
        refused = command(ambiguous)
        assert (refused.code, refused.out) == (2, "")
        assert all(part in refused.err for part in ('new.csv:2: "1.234"', "(decimal=comma)", "(dates=month-first)"))
        settled = command(ambiguous, "decimal=comma", "dates=month-first")
        assert (settled.code, settled.out) == (0, command(clean).out)
    with pytest.raises(UserError, match=r'row 1: "1\.234"'):
        prices.predict([{"size": size, "zip": "7", "sold": None, "share": None} for size in ("1.234", "0,5")])


def test_a_runs_spelling_is_not_forced_on_other_files(tmp_path, capsys):
    german = [{"x": f"{n}.000", "z": n, "y": n} for n in range(1, 9)]
    run = train(tmp_path, german, **{"task.decimal": "comma", "train.steps": 0})
    capsys.readouterr()
    alone, beside_a_point = run.predict([{"x": "1.234", "z": "2"}, {"x": "1.234", "z": "2.0"}])
    assert [alone, beside_a_point] == run.predict([{"x": 1234, "z": 2}, {"x": 1.234, "z": 2}])
    assert "trained with task.decimal=comma" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,area,zip,sold,share\na,1,7,,\n", "not here: size. Columns found: id, area"),
        (HEADER + "a,900,7,,5%\nb,large,7,,5%\n", 'new.csv:3: "large" in size is not a number'),
        (HEADER + "a,900,7,,25\n", "another unit than in training (%)"),
        (HEADER + "a,90 sqm,7,,25%\n", "another unit than in training (none)"),
        (HEADER, "a header, but no row"),
    ],
)
def test_bad_rows_are_named_before_any_is_predicted(text, message, predict):
    result = predict(text)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_category_is_found_in_another_case_and_an_unknown_one_is_warned_of(predict):
    result = predict(HEADER + "a,900,B2,,\nb,900,b2,,\nc,900,C3,,\n")
    known, other_case, unknown = (float(row["prediction"]) for row in csv.DictReader(io.StringIO(result.out)))
    assert known == pytest.approx(other_case) != unknown
    assert 'new.csv:4: "C3" in zip' in result.err


def test_a_validation_file_takes_the_kinds_of_the_training_file(tmp_path):
    data, val = write(tmp_path / "data.csv", houses(20, 0)), write(tmp_path / "val.csv", [houses(1, 1)[0] | {"zip": 7}])
    run = graftwork.train("tabular", data, val=val, out=tmp_path / "run", settings={"train.steps": 1})
    run = graftwork.resume(run.path, settings={"train.steps": 2})
    last = [line for line in run.metrics() if line["split"] == "val"][-1]
    assert last["rmse"] == pytest.approx(graftwork.load(run.path, checkpoint="last").evaluate(val)["rmse"])


def test_users_text_cannot_become_a_formula(tmp_path, cli):
    rows = [{"id": name, "x": n, "y": label} for n, (name, label) in enumerate([("=1+1", "@SUM(A1)"), ("-2+3", "-1")])]
    run = train(tmp_path, rows, **{"train.holdout": 0, "train.steps": 10})
    assert cli("predict", run.path, "--input", tmp_path / "data.csv", "--out", tmp_path / "out").code == 0
    header, *lines = csv.reader((tmp_path / "out" / "predictions.csv").read_text().splitlines())
    assert header == ["id", "prediction", "probability_-1", "probability_@SUM(A1)"]
    assert [line[:2] for line in lines] == [["'=1+1", "'@SUM(A1)"], ["'-2+3", "-1"]]
    assert csv_line([" +1", "\tx", "a;=b", "a\r=b", "x-y", -2.5]) == "' +1,'\tx,a;'=b,\"a\r=b\",x-y,-2.5\n"


def test_a_base_run_keeps_its_ids_and_statistics_and_grows(tmp_path):
    old = [{"x": n, "town": town, "y": label} for n, (town, label) in enumerate([("Ulm", "m"), ("Jena", "n")] * 3)]
    new = [{"x": 99, "town": town, "y": label} for town, label in [("Aue", "a"), ("ULM", "m")] * 3]
    base = train(tmp_path / "old", old, **{"train.steps": 5})
    run = train(tmp_path / "new", new, base=base.path, **{"train.steps": 0, "train.holdout": 0})
    encoding = run.task.encoding
    assert (encoding.classes, encoding.scales) == (["m", "n", "a"], base.task.encoding.scales)
    assert [label for _, label in encoding.categories][2:] == ["Aue"]
    before, after = (
        torch.tensor([list(o.values["probabilities"].values()) for o in r.predict(old)]) for r in (base, run)
    )
    assert_close(after[:, :2] / after[:, :2].sum(1, keepdim=True), before)


def test_the_only_row_of_a_class_is_not_held_out(tmp_path):
    rows = [{"x": n, "y": label} for n, label in enumerate("aaaaaabcde")]
    assert train(tmp_path, rows, **{"train.holdout": 0.9, "train.steps": 0}).task.encoding.classes == list("abcde")


def test_check_shows_rows_as_the_model_sees_them(tmp_path):
    rows = [{"x": x, "note": "one two three", "y": y} for x, y in [(1, "a"), (3, "b")]]
    settings = {"task.kinds": {"note": "text"}, "task.max_length": 2, "train.holdout": 0}
    result = graftwork.check("tabular", write(tmp_path / "t.csv", rows), settings=settings)
    assert result["shown"][0] == 'x=-0.98, note="one two" -> a'
    assert "Rows with a text cut to task.max_length=2: 100.0%" in result["facts"]


def test_what_cannot_train_is_refused(tmp_path):
    with pytest.raises(UserError, match="the same in every training row"):
        train(tmp_path, [{"x": n, "y": "a"} for n in range(5)])
    with pytest.raises(UserError, match=r'task\.activation: .*Did you mean "gelu"'):
        graftwork.resolve_settings("tabular", settings=["task.activation=gelu_"])


def test_assets_of_another_format_are_refused(prices, tmp_path):
    stored = shutil.copytree(prices.path, tmp_path / "run") / "assets" / "table.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="has the format 2"):
        graftwork.load(tmp_path / "run").predict(houses(1, 0))


def test_conformance():
    from graftwork.testing import check_task

    check_task("tabular")
