import csv
import io
import json
import math
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from graftwork import Assets, Source, UserError
from graftwork_tabular.dates import read_date
from graftwork_tabular.numerals import read_numeral
from graftwork_tabular.task import Tabular

PAGE = (Path(__file__).parents[3] / "docs" / "tabular.md").read_text(encoding="utf-8")
CLEAN = {
    "price": ["1234.5", "-0.1", "", "2.125"],
    "count": ["1200", "3", "45000", "7"],
    "sold": ["2024-01-02", "2024-03-25", "2023-12-01", ""],
    "town": ["Köln", "NA", "007", "Köln"],
    "paid": ["true", "false", "true", "false"],
    "target": ["1", "0", "0", "1"],
}


def write(path, columns, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([list(columns), *zip(*columns.values(), strict=True)])
    path.write_text(text.getvalue(), encoding="utf-8", newline="")
    return path


def read_examples(path, **settings):
    source = Source(path)
    examples = list(Tabular(Tabular.Settings(**settings), Assets(path.parent), None).read(source))
    source.raise_problems()
    return examples


@pytest.fixture
def column(tmp_path):
    """The kind and the values that a column `x` is read as."""

    def read(cells, separator=";", beside=None, name="x", **settings):
        table = {name: cells, "target": [f"c{n % 2}" for n in range(len(cells))]} | (beside or {})
        examples = read_examples(write(tmp_path / "t.csv", table, separator), **settings)
        return examples[0].values["layout"]["kinds"][name], [each.values["cells"][name] for each in examples]

    return read


@pytest.fixture
def fingerprint(cli):
    def run(path, *settings):
        result = cli("check", "tabular", "--data", path, "--data-only", "--json", *settings)
        assert result.code == 0, result.err
        return json.loads(result.out)["fingerprint"]

    return run


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def test_the_clean_table_is_read_as_typed(tmp_path):
    first, second, third, fourth = (e.values["cells"] for e in read_examples(write(tmp_path / "t.csv", CLEAN)))
    sold = seconds(2024, 1, 2)
    assert first == {"price": 1234.5, "count": 1200, "sold": sold, "town": "Köln", "paid": "true", "target": "1"}
    assert (second["town"], third["town"], third["price"], fourth["sold"]) == ("NA", "007", None, None)


@pytest.mark.parametrize(
    ("separator", "changes"),
    [
        (";", {"price": ["1.234,5", "-0,1", "", "2,125"], "count": ["1.200", "3", "45.000", "7"]}),
        (",", {"price": ["1,234.50", "(0.1)", "NA", "2.125"], "count": ["1,200", "3", "45,000", "7"]}),
        ("\t", {"price": ["1\xa0234,5", "−0,1", "#N/A", "2,125"], "count": ["1 200", "3", "45\u202f000", "7"]}),
        ("|", {"price": ["CHF 1'234.5", "CHF .1-", "-", "CHF 2.125"], "count": ["1.2E+03", "3.0", "45e3", "７"]}),
        (",", {"price": ["$1,234.50", "-$0.10", "null", "$2.125"], "target": ["1.0", "0.0", "0.0", "1.0"]}),
        (",", {"sold": ["02/01/2024", "25/03/2024", "01/12/2023", "NaT"]}),
        (",", {"sold": ["1/2/24", "3/25/24", "12/1/23", ""]}),
        (",", {"sold": ["02.01.2024", "2024/03/25", "2023-12-01T01:00:00+01:00", "?"]}),
        (",", {"sold": ["2 Jan 2024", "Monday, March 25, 2024", "01-DEC-23", ""]}),
        (",", {"town": ["KO\u0308LN", "na", "007", "KÖLN"], "paid": ["TRUE", "False", "True", "FALSE"]}),
        (",", {"id": list("abcd"), "": list("0123"), "source": ["web"] * 4, "comment": [""] * 4}),
    ],
)
def test_other_spellings_have_the_same_fingerprint(separator, changes, tmp_path, fingerprint):
    other = {name.upper(): cells for name, cells in reversed((CLEAN | changes).items())}
    clean = fingerprint(write(tmp_path / "clean.csv", CLEAN))
    assert fingerprint(write(tmp_path / "other.csv", other, separator)) == clean


def test_typed_files_have_the_same_fingerprint_and_other_values_do_not(tmp_path, fingerprint):
    typed = CLEAN | {
        "price": [1234.5, -0.1, math.nan, 2.125],
        "count": [1200, 3, 45000, 7],
        "sold": [date(2024, 1, 2), date(2024, 3, 25), date(2023, 12, 1), None],
        "paid": [True, False, True, False],
        "target": [1.0, 0.0, 0.0, 1.0],
    }
    rows = [dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in rows))
    narrow = {
        "price": pyarrow.array(typed["price"], pyarrow.float32()),
        "count": [Decimal(f"{count}.000") for count in typed["count"]],
        "target": [Decimal(f"{label:.4f}") for label in typed["target"]],
    }
    pyarrow.parquet.write_table(pyarrow.table(typed | narrow), tmp_path / "t.parquet")
    clean = fingerprint(write(tmp_path / "clean.csv", CLEAN))
    assert fingerprint(tmp_path / "t.jsonl") == fingerprint(tmp_path / "t.parquet") == clean
    assert fingerprint(write(tmp_path / "other.csv", CLEAN | {"count": ["1200", "3", "45000.01", "7"]})) != clean


def test_the_documented_files_hold_the_same_examples(tmp_path, fingerprint):
    blocks = re.findall(r"```(csv|jsonl)\n(.*?)```", PAGE, re.DOTALL)
    paths = [tmp_path / f"{number}.{suffix}" for number, (suffix, _) in enumerate(blocks)]
    for path, (_, text) in zip(paths, blocks, strict=True):
        path.write_text(text, encoding="utf-8")
    assert len(paths) == 3
    assert len({fingerprint(path, "task.target=price") for path in paths}) == 1
    kinds = read_examples(paths[1], target="Price")[0].values["layout"]["kinds"]
    assert kinds == {"area": "number", "listed": "date", "price": "number", "remark": "text", "town": "category"}


def test_the_documented_spellings():
    def spellings(row):
        return re.findall(r"`(.*?)`", re.search(rf"^\| {row} \|.*", PAGE, re.MULTILINE)[0])

    numbers = [set(read_numeral(text).readings.values()) for text in spellings("Numbers") + spellings("Units")]
    assert numbers == [{value} for value in [1234.5] * 5 + [123456, 1200, -5, -5, -5, 12, 12, 12, 0.25]]
    assert {value for text in spellings("Dates") for value in read_date(text).readings.values()} == {
        seconds(2024, 1, 31)
    }
    times = [seconds(1970, 1, 1, *time) for time in [(13, 5), (13, 5, 30), (12, 5)]]
    assert [read_date(text).readings["day-first"] for text in spellings("Times")] == times


@pytest.mark.parametrize(
    ("cells", "separator", "key", "meanings"),
    [
        (["7", "1.234"], ";", "decimal", {"point": 1.234, "comma": 1234}),
        (["7", "1,234"], ",", "decimal", {"point": 1234, "comma": 1.234}),
        (["0,5", "1.234", "0.25"], ",", "decimal", {"point": 1.234, "comma": 1234}),
        (["03/03/2024", "01/02/2024"], ",", "dates", {"day-first": 1706745600, "month-first": 1704153600}),
    ],
)
def test_an_ambiguous_cell_is_named_and_a_setting_settles_it(cells, separator, key, meanings, column):
    with pytest.raises(UserError, match=rf't\.csv:3: "{cells[1]}" in x may be .*task\.{key}='):
        column(cells, separator)
    assert {way: column(cells, separator, **{key: way})[1][1] for way in meanings} == meanings


def test_other_columns_settle_a_cell_but_typed_numbers_and_categories_do_not(column, tmp_path):
    assert column(["7", "1.234"], ",", beside={"z": ["0,5", "1"]})[1] == [7, 1234]
    with pytest.raises(UserError, match="may be"):
        column(["7", "1.234"], beside={"version": ["2.10", "3"]}, kinds={"version": "category"})
    (tmp_path / "t.jsonl").write_text('{"x": "1.234", "z": 0.5, "y": "a"}\n{"x": "7", "z": 1.5, "y": "b"}')
    with pytest.raises(UserError, match="may be"):
        read_examples(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("cells", "settings", "value", "warning"),
    [
        (["1.234", "7"], {}, 1.234, "If 1234 is meant, set task.decimal=comma"),
        (["01.02.2024", "03.03.2024"], {}, seconds(2024, 2, 1), "set task.dates=month-first"),
        (["1.234", "0.5"], {"decimal": "comma"}, 1.234, "despite decimal=comma"),
        (["31/01/55", "30/01/99"], {}, seconds(2055, 1, 31), "1969 to 2068"),
        (["a", "A"], {}, "a", 'both "a" and "A"'),
    ],
)
def test_a_reading_by_custom_is_never_silent(cells, settings, value, warning, column, capsys):
    assert column(cells, ",", **settings)[1][0] == value
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["007", "12", "13"], "category"),
        (["1st", "2nd", "3rd", "3rd"], "category"),
        (["1.2.10", "1.3.11", "2.0.1"], "category"),
        (["New York", "Los Angeles"] * 3, "category"),
        (["red wine", "green tea", "black coffee"], "text"),
        (["这家店的服务非常好", "送货太慢了不会再买"], "text"),
        (["13:05", "7:00 am"], "date"),
        (["5", "?", "?", "?", "6"], "number"),
    ],
)
def test_kinds(cells, kind, column):
    assert column(cells)[0] == kind


@pytest.mark.parametrize(
    ("labels", "settings", "kind"),
    [
        ("1 2 3 1 2 3", {}, "category"),
        ("1 2 3 4 5 6", {}, "number"),
        ("0.5 1 0.5 1 0.5 1", {}, "number"),
        ("1 2 3 1 2 3", {"objective": "regression"}, "number"),
        ("a b c d e f", {}, "category"),
    ],
)
def test_the_objective(labels, settings, kind, column):
    assert column(labels.split(), name="y", target="y", **settings)[0] == kind


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("about 5", "is not a number.*task.kinds.x=category"),
        ("#DIV/0!", "is not a number"),
        ("inf", "is not a number"),
        ("12,34,5", "is not a number"),
        ("5²", "is not a number|another unit"),
        ("1e99", "too large"),
        ("5k", "another unit"),
    ],
)
def test_a_stray_cell_does_not_turn_numbers_into_categories(cell, cause, column):
    with pytest.raises(UserError, match=rf"t\.csv:4: .*({cause})"):
        column(["1", "2", cell, "4"])


@pytest.mark.parametrize("cell", ["31/02/2024", "3. März 2024", "24-01-02", "2024-01-02 25:00", "soon", "12"])
def test_a_date_that_cannot_be_read_is_named(cell, column):
    with pytest.raises(UserError, match=r"t\.csv:3: .*cannot be read as a date"):
        column(["2024-01-02", cell, "2024-01-03"])


@pytest.mark.parametrize("cells", ["45322 45323", "20240131 20240201", "1706659200000 1706745600000"])
def test_numbers_that_may_be_dates_are_asked_about(cells, column):
    with pytest.raises(UserError, match=r"task\.kinds\.due_date=date"):
        column(cells.split(), name="due_date")
    days = [seconds(2024, 1, 31), seconds(2024, 2, 1)]
    assert column(cells.split(), name="due_date", kinds={"Due Date": "date"}) == ("date", days)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("a,b\n1,2\n3,4", {}, r"(?s)Columns found: a, b.*task\.target=NAME"),
        ("label,y\n1,2\n3,4", {}, "label and y could each be"),
        ("area,y\n1,2\n3,4", {"kinds": {"aera": "text"}}, 'Did you mean "area"'),
        ("a,y\n1,2\n3,4", {"periods": {"y": 7}}, "only a feature"),
        ("id,y\n1,2\n3,4", {}, "no column besides y"),
        ("a,y\n", {}, "a header, but no row"),
        ("a,y\n1,0\n2,NA\n3,1\n4,", {}, r"(?s):3: the target y is missing.*:5: the target"),
        ("id,a,y\np,1,1.5\nq,2,2.5\nTotal,3,4", {}, ":4: .*row of totals"),
        ('{"a": 1, "y": 0}\n{"a": [1], "y": 1}\n{"a": 2, "y": 1}', {}, ":2: a holds a list"),
        ('{"a": [1], "b": 1, "y": 0}\n{"a": [2], "b": 2, "y": 1}', {}, ":1: a holds a list.*=ignore"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(text, settings, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_examples(tmp_path / "t.csv", **settings)


def test_columns_can_be_chosen_and_one_can_give_the_splits(tmp_path):
    path = write(tmp_path / "t.csv", CLEAN | {"split": ["train", "Train", "validation", "test"]})
    examples = read_examples(path, kinds={"town": "ignore"})
    assert [each.split for each in examples] == ["train", "train", "val", "test"]
    assert list(examples[0].values["cells"]) == ["count", "paid", "price", "sold", "target"]
    assert list(read_examples(path, features=["Price"])[0].values["cells"]) == ["price", "target"]


@given(st.decimals(-(10**12), 10**12, places=3), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_number_reads_back(value, marks):
    text = f"{value:,}".translate(str.maketrans(",.", marks))
    assert read_numeral(text).readings["point" if marks[1] == "." else "comma"] == float(value)


@given(st.lists(st.text("0123456789.,-+/:eE %$()TZ٣", max_size=12) | st.floats().map(str), min_size=2, max_size=4))
@example(["0001-01-01 00:00+05:00", "9999-12-31 23:59-05:00"])
@example(["01/02/0001 00:00+99:00", "02/01/9999"])
@example(["1e999", "9" * 5000])
def test_any_cells_give_values_or_a_user_error(tmp_path_factory, cells):
    path = write(tmp_path_factory.getbasetemp() / "any.csv", {"x": cells, "y": list(range(len(cells)))}, ";")
    try:
        values = [each.values["cells"]["x"] for each in read_examples(path)]
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert all(value is None or isinstance(value, str) or math.isfinite(value) for value in values)
