import pytest

from graftwork import UserError
from graftwork_sweep.axes import Interval, read_arguments


@pytest.mark.parametrize(
    "typed, values",
    [
        ("1e-4,3e-4", ["1e-4", "3e-4"]),
        ("1.10, 007,null,true", ["1.10", "007", "null", "true"]),
        ("choice(1e-4,a)", ["1e-4", "a"]),
        ("8,8,16", ["8", "16"]),
        ("range(1,7,2)", ["1", "3", "5"]),
        ("range(0.1,0.35,0.1)", ["0.1", "0.2", "0.3"]),
        ("sort(3,1,2)", ["1", "2", "3"]),
        ("[0.9,0.99],[0.8,0.9]", ["[0.9, 0.99]", "[0.8, 0.9]"]),
        ("['a,b',c],[]", ['["a,b", "c"]', "[]"]),
        ("'a, b','ç=d',${oc.env:HOME}", ["a, b", "ç=d", "${oc.env:HOME}"]),
    ],
)
def test_choices(typed, values):
    fixed, axes = read_arguments([f"task.x={typed}"])
    assert not fixed and list(axes["task.x"].values) == values


@pytest.mark.parametrize(
    "typed", ["1e3", "007", "", "~/my data (é)/a=b", "${x}", "[0.8,0.9]", "[é,ü]", "'tis", "C:\\\\x"]
)
def test_one_value_stays_as_typed(typed):
    assert read_arguments([f"task.x={typed}"]) == ({"task.x": typed}, {})


def test_a_comma_is_quoted_or_escaped():
    assert read_arguments(["a.x='é, b'", "a.y=a\\,b"]) == ({"a.x": "é, b", "a.y": "a,b"}, {})


def test_intervals():
    _, axes = read_arguments(["a.x=tag(log,interval(1e-5,1e-3))", "a.y=int(interval(1,8))"])
    assert axes == {"a.x": Interval(1e-5, 1e-3, True, False), "a.y": Interval(1, 8, False, True)}
    assert Interval(0.999, 0.9999, False, False).text(0.99912345678) == "0.9991235"
    assert Interval(0.123456, 1, False, False).text(0.123456) == "0.1235"
    assert Interval(0.123416, 1, False, False).text(0.123416) == "0.123416"  # rounding never leaves the interval


def test_glob_chooses_among_components():
    assert {"adam", "radam"} <= set(
        values := read_arguments(["optimizer=glob(*ada*,exclude=adamw)"])[1]["optimizer"].values
    )
    assert not {"adamw", "sgd"} & set(values)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("a.x", "not a setting"),
        ("a.x=1 a.x=2", "twice"),
        ("a.x=é,ü", "in quotes"),
        ("a.x=1,", "not Hydra's sweep syntax"),
        ("a.x=range(1", "not Hydra's sweep syntax"),
        ("a.x=range(5,1)", "no value"),
        ("a.x=range(1,5,0)", "cannot be enumerated"),
        ("a.x=range(0,1000000000000)", "over 10,000"),
        ("a.x=interval(2,1)", "lower end first"),
        ("a.x=tag(log,interval(0,1))", "above 0"),
        ("a.x=tag(lgo,interval(1,2))", "only tag"),
        ("a.x=glob(*)", "components"),
    ],
)
def test_mistakes(arguments, cause):
    with pytest.raises(UserError, match=cause):
        read_arguments(arguments.split())
