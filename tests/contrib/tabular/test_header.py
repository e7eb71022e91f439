"""Tables without a header, labels that look alike, columns that go unused, and Hugging Face data sets."""

import json

import pytest

import graftwork
from graftwork import Assets, Source, UserError
from graftwork_tabular.labels import describe_lookalikes
from graftwork_tabular.task import Tabular

NAMES = "sex,length,weight,rings"
SHELLS = "".join(f"{'FMI'[n % 3]},{0.3 + n / 100:.2f},{n * n / 50 - 1:.2f},{7 + n % 4}\n" for n in range(24))
UNTRAINED = {"train.steps": 0, "train.holdout": 0, "train.evaluate_every": 0}


@pytest.fixture
def write(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def check(cli):
    return lambda path, *settings: cli("check", "tabular", "--data", path, "--data-only", "--json", *settings)


def fingerprint(result):
    assert result.code == 0, result.err
    return json.loads(result.out)["fingerprint"]


def read(path, **settings):
    source = Source(path)
    examples = list(Tabular(Tabular.Settings(**settings), Assets(path.parent), None).read(source))
    source.raise_problems()
    return examples


@pytest.mark.parametrize(
    "text, target",
    [
        (SHELLS, "7"),
        (SHELLS, None),
        ("F,#DIV/0!,1.5,8\n" + SHELLS, "8"),
        ("X,0.4,1.5,8\n" + SHELLS, "8"),  # the only row of its kind
        (SHELLS.replace(",", ";").replace(".", ","), "rings"),
        ("0,0,1\n0,1,0\n1,1,1\n", "1"),  # as names, these would be doubles
        (",-5,x\n3,-6,y\n4,2,x\n", "x"),
        ("1,2,setosa\n3,4,setosa\n5,9,virginica\n", "setosa"),
        ("y,n,red\nn,n,blue\ny,y,red\nn,y,blue\n", None),
        ("2024-01-02,Ann\n2024-03-04,Bob\n2024-05-06,Eve\n", "Ann"),
        ("spam\tWin a free trip to Rome today\nham\tSee you at the station at five\n", "spam"),
    ],
)
def test_a_table_without_a_header_is_refused(write, text, target):
    with pytest.raises(UserError, match=r"table.csv:1: .*no header.*task\.header="):
        read(write(text), target=target)


@pytest.mark.parametrize(
    "text, target",
    [
        ("0,1,2\n5,3,1\n2,1,0\n7,4,1\n", "2"),  # pandas' own names
        ("country,2019,2020\nChad,1.5,2.5\nPeru,2.5,1.5\nOman,3.5,4.5\n", "2020"),
        ("400.5,401.0,label\n0.1,0.2,a\n0.3,0.1,b\n", None),
        ("400.5,401.0,sugar,lot\n0.1,0.2,3.5,a\n0.3,0.1,4.5,b\n", "401.0"),
        ("text,spam\nWin a free trip to Rome today,spam\nSee you at the station at five,ham\n", "spam"),
        ("400.5,401.0,sort\n" + "0.1,0.2,a\n" * 4 + "0.3,0.1,b\n", "sort"),
        ("400.5,401.0,sort\n" + "0.1,0.2,a\n0.3,0.1,b\n" * 4, "401.0"),
        ("1st,2nd,y\n1,2,a\n3,5,b\n", None),
    ],
)
def test_names_that_look_like_values_are_still_a_header(write, text, target):
    assert len(read(write(text), target=target)) == text.count("\n") - 1


def test_stated_columns_give_the_examples_of_the_table_with_its_header(write, check):
    stated = (f"task.header={NAMES}", "task.target=rings")
    clean = fingerprint(check(write(f"{NAMES}\n{SHELLS}"), "task.target=rings"))
    assert fingerprint(check(write(SHELLS), *stated)) == clean
    assert fingerprint(check(write(f"{NAMES.upper()}\n{SHELLS}"), *stated)) == clean
    arrays = "".join(json.dumps(line.split(",")) + "\n" for line in SHELLS.splitlines())
    assert fingerprint(check(write(arrays, "rows.jsonl"), *stated)) == clean
    wider = "".join(f"{number},x,{line}\n" for number, line in enumerate(SHELLS.splitlines()))
    assert fingerprint(check(write(wider), f"task.header=-,-,{NAMES}", "task.target=rings")) == clean

    assert "has 4 columns" in check(write(SHELLS), "task.header=sex,length,rings", "task.target=rings").err
    assert "fewer columns" in check(write(SHELLS), f"task.header=id,{NAMES}", "task.target=length").err
    assert "looks like a header" in check(write(f"a,b,c,d\n{SHELLS}"), *stated).err


def test_a_header_of_numbers_can_be_vouched_for(write):
    path = write("1.5,2.25\n1,2\n3,5.5\n")
    with pytest.raises(UserError, match="give its own names"):
        read(path, target="2.25")
    assert len(read(path, target="2.25", header=["1.5", "2.25"])) == 2


def test_a_run_with_stated_columns_predicts_tables_with_and_without_a_header(write, cli, tmp_path):
    settings = UNTRAINED | {"task.header": NAMES.split(","), "task.target": "rings"}
    run = graftwork.train("tabular", write(SHELLS), out=tmp_path / "run", settings=settings)

    def predict(text, *options):
        return cli("predict", run.path, "--input", write(text, "new.csv"), *options)

    expected = predict("weight,sex,length\n2.5,M,0.4\n").out
    assert expected.count("\n") == 2
    assert predict("M,0.4,2.5\n").out == predict("M,0.4,2.5,9\n").out == expected
    assert predict("2.5,0.4,M\n", "header=weight,length,sex").out == expected
    assert "with header=NAME" in predict("0.4,2.5\n").err
    assert "a text alone is not enough" in cli("predict", run.path, "--text", "M").err


def test_labels_that_differ_only_in_punctuation_or_width_are_named(write, check, cli, tmp_path):
    for twin in ("high.", "ｈｉｇｈ", "High", '"high"', "high!", "high。", "hi\u200bgh"):
        assert describe_lookalikes(["high", "low", twin], []) == f'"high" and "{twin}"'
    assert describe_lookalikes(["very high", "very_high", "<=50K", "<=50K."], []).count(" and ") == 2
    assert not describe_lookalikes(
        ["A", "A+", "A-", "C", "C#", "-1", "1", "1.5", "15", ".5", "5", "<5", ">5", "?", "!"], []
    )

    rows = "x,label\n" + "".join(f"{n},{['high', 'low'][n % 2]}\n" for n in range(20))
    assert 'label has both "high" and "high." and "ｈｉｇｈ"' in check(write(f"{rows}1,high.\n2,ｈｉｇｈ\n")).err
    assert "kept apart" not in check(write(rows), "--val", write("x,label\n1,HIGH\n2,low\n", "val.csv")).err
    later = write("x,label\n1,high.\n2,low\n", "later.csv")
    assert '"high" and "high."' in check(write(rows), "--val", later).err
    run = graftwork.train("tabular", write(rows), out=tmp_path / "run", settings=UNTRAINED)
    assert '"high" and "high."' in cli("check", "tabular", "--data", later, "--base", run.path).err


def test_every_column_that_is_not_used_is_named(write, check):
    rows = "".join(f"{n},{n},{n % 3},{n % 5},{n % 7},{n % 2}\n" for n in range(20))
    table, val = write(f"id,,a,b,c,y\n{rows}"), write("a,y,colour\n1,0,red\n2,1,blue\n", "val.csv")
    said = check(table, "task.kinds.b=ignore").err
    assert "not used: column 2 (no name), id (an id), b (task.kinds)" in said
    said = check(table, "task.features=a", "--val", val).err
    assert "c (not in task.features)" in said and "val.csv: not used: colour" in said


def test_a_hugging_face_data_set_is_read_with_its_splits_and_classes(write, check, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"x": datasets.Value("float64"), "label": datasets.ClassLabel(num_classes=30)})
    columns = {
        "train": {"x": [n / 4 for n in range(60)], "label": [n % 30 for n in range(60)]},
        "validation": {"x": [0.5, 1.5], "label": [2, 6]},
        "test": {"x": [2.5], "label": [-1]},
    }
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict(each, features) for name, each in columns.items()})
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    for name, split in splits.items():
        split.to_parquet(tmp_path / "hub [1]" / "data" / f"{name}-00000-of-00001.parquet")
    rows = [
        f"{x},{label},{name}\n"
        for name in ("train", "validation")
        for x, label in zip(*columns[name].values(), strict=True)
    ]
    clean = fingerprint(check(write("x,label,split\n" + "".join(rows)), "task.objective=classification"))
    for data in (tmp_path / "saved", tmp_path / "hub [1]", tmp_path / "saved" / "*" / "data-*.arrow"):
        result = check(data)
        assert fingerprint(result) == clean, data
        assert "(classification)" in result.err and "are left out: 1" in result.err
