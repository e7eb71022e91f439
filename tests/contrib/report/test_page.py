import base64
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graftwork_report import page as pages
from graftwork_report.chart import HEIGHT, WIDTH, Chart, Line
from graftwork_report.curves import Curve
from graftwork_report.rendering import templates


class Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("img", "meta"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def parse(html):
    tree = Tree()
    tree.feed(html)
    return tree.builder.close()


def read(file):
    return parse(file.read_text(encoding="utf-8"))


def text(element):
    return "".join(element.itertext())


def curves(page):
    return {
        (figure.findtext("figcaption/b"), line.get("data-label")): json.loads(line.get("data-points"))
        for figure in page.iter("figure")
        for line in figure.iter("g")
    }


def pairs(page):
    return {entry.findtext("dt"): entry.findtext("dd") for entry in page.findall(".//dl/div")}


def table(page):
    header, *rows = ([text(cell) for cell in row] for row in page.find(".//table").iter("tr"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_run_writes_its_own_report_and_again_after_a_resume(train, cli):
    run = train("train.minutes=1e-12", "train.log_grad_norms=true")
    assert pairs(read(run.path / "report.html"))["status"] == "paused"
    assert cli("resume", run.path).code == 0
    page, rows = read(run.path / "report.html"), list(run.metrics())

    titles = {"loss": "loss", "square": "square", "distance": "distance", "lr": "learning rate"}
    titles |= {"grad_norm": "gradient norm", "hits@1": "hits@1"}
    expected = {
        (title, label): [[row["step"], pytest.approx(row[name], rel=1e-4)] for row in logged]
        for name, title in titles.items()
        for split, label in (("train", "training"), ("val", "validation"))
        if (logged := [row for row in rows if row["split"] == split and name in row])
    }
    assert curves(page) == expected and len(expected) == 9
    best, shown = max((row for row in rows if "hits@1" in row), key=lambda row: row["hits@1"]), pairs(page)
    assert (shown["status"], shown["best checkpoint"]) == ("finished", f"step {best['step']}")
    assert float(shown["square"]) == pytest.approx(best["square"], rel=1e-3)
    assert (shown["optimizer.lr"], shown["torch"]) == ("0.05", run.manifest()["versions"]["torch"])
    assert {row["parameter"] for row in table(page)} == {"weight", "bias"}
    embedded = [base64.b64decode(audio.get("src").partition(",")[2]) for audio in page.iter("audio")]
    assert embedded == [file.read_bytes() for file in sorted(run.path.glob("media/*/*.wav"))] and len(embedded) == 3


def test_several_runs_are_ranked_with_the_settings_that_differ(train, cli, tmp_path):
    runs = [train(f"optimizer.lr={lr}", "train.steps=2", name=f"all/{lr}") for lr in (0.001, 0.002)]
    (tmp_path / "all" / "sweep.json").write_text("{}")
    assert cli("report", tmp_path / "all").out == f"{tmp_path / 'all' / 'report.html'}\n"
    page = read(tmp_path / "all" / "report.html")
    assert runs[1].best()[1] > runs[0].best()[1]
    assert [(row["run"], row["optimizer.lr"]) for row in table(page)] == [("0.002", "0.002"), ("0.001", "0.001")]
    assert [float(row["hits@1"]) for row in table(page)] == pytest.approx([r.best()[1] for r in runs[::-1]], rel=1e-3)
    assert "train.steps" not in table(page)[0] and "optimizer.lr" not in pairs(page)
    assert curves(page)["learning rate", "0.002"] == [[1, 0.002], [2, 0.002]]
    assert cli("report", *(tmp_path / "all").glob("*"), "--out", tmp_path / "all.html").code == 0
    assert table(read(tmp_path / "all.html")) == table(page)


def test_runs_in_progress_and_of_one_name(write_run, cli, tmp_path):
    rows = [{"step": 1, "split": "train", "loss": 2.0}, {"step": 2, "split": "train", "loss": None}, '{"step": 3, "sp']
    begun, empty = write_run("a/run", rows), write_run("b/run")
    (empty / "metrics.jsonl").unlink()
    assert cli("report", begun).code == cli("report", empty).code == 0
    assert curves(read(begun / "report.html")) == {("loss", "training"): [[1, 2]]}
    assert "1 not finite" in text(read(begun / "report.html"))
    assert "Nothing has been logged" in text(read(empty / "report.html"))
    cli("report", begun, empty, begun, "--out", tmp_path / "new" / "both.html")
    assert [row["run"] for row in table(read(tmp_path / "new" / "both.html"))] == ["a/run", "b/run"]


def test_a_million_steps_make_a_small_page_that_keeps_a_spike(write_run, cli):
    line = '{"step": %d, "split": "train", "loss": %d}\n'
    run = write_run("long", (line % (step, 30 if step == 654_321 else 1) for step in range(1, 1_000_001)))
    cli("report", run)
    assert (run / "report.html").stat().st_size < 50_000
    page = read(run / "report.html")
    x, y = min(
        (tuple(map(float, p.split(","))) for p in page.find(".//polygon").get("points").split()), key=lambda p: p[1]
    )
    labels = {label.text: label for label in page.iter("text")}
    assert y == pytest.approx(float(labels["30"].get("y")), abs=0.1)
    assert float(labels["600k"].get("x")) < x < float(labels["800k"].get("x"))


@given(st.lists(st.lists(st.floats(-1e6, 1e6), max_size=40), max_size=8))
def test_thinning_equals_numpy_over_equal_stretches(chunks):
    curve, values = Curve(6), []
    for chunk in chunks:
        curve.extend(range(len(values), len(values) + len(chunk)), chunk)
        values += chunk
    width = next(2**power for power in range(9) if 6 * 2**power >= len(values))
    parts = [values[start : start + width] for start in range(0, len(values), width)]
    found = [(s.first_step, s.low, s.high, pytest.approx(s.mean, abs=1e-6)) for s in curve.stretches]
    assert found == [(n * width, min(part), max(part), np.mean(part)) for n, part in enumerate(parts)]


@given(st.lists(st.floats() | st.sampled_from([0.0, 1e-320, 1e308, 1.0, 1 + 1e-15]), min_size=1, max_size=9))
def test_any_values_are_drawn_inside_the_chart(values):
    curve = Curve(4)
    curve.extend(range(len(values)), values)
    draw = templates().get_template("parts.html").module.chart
    drawing = parse(draw(Chart("x", [Line("x", curve, 0)], len(values), alone=True)))
    assert (drawing.find(".//polyline") is not None) == bool(curve.stretches)
    for shape in [*drawing.iter("polyline"), *drawing.iter("polygon")]:
        for x, y in (map(float, point.split(",")) for point in shape.get("points").split()):
            assert 0 <= x <= WIDTH and 0 <= y <= HEIGHT


def test_media_stay_within_the_budget_and_the_run(write_run, cli, monkeypatch, tmp_path):
    run = write_run("media")
    (tmp_path / "private").write_text("private")
    for step in range(1, 102):
        (folder := run / "media" / f"step-{step:08}").mkdir(parents=True)
        (folder / "a.png").write_bytes(b"x" * 100)
        (folder / "link.txt").symlink_to(tmp_path / "private")
    monkeypatch.setattr(pages, "MEDIA_BYTES", 350)
    cli("report", run)
    page = read(run / "report.html")
    assert [heading.text for heading in page.iter("h4")] == ["step 1", "step 51", "step 101"]
    assert "Showing 3 of 101 steps" in text(page) and "private" not in text(page)


def test_mistakes_get_one_message_and_lose_nothing(write_run, cli, tmp_path):
    run, damaged = write_run("run"), write_run("damaged", ["nonsense\n"])
    (tmp_path / "empty").mkdir()
    mistakes = {
        (tmp_path / "empty",): "not a run",
        (run, tmp_path / "missing", "--out", tmp_path / "x.html"): "no such folder",
        (run, "--out", tmp_path): "is a folder",
        (run, "--out", run / "run.json"): "not overwritten",
        (run, "--out", run / "run.json" / "x.html"): "cannot write",
        (damaged,): "metrics.jsonl:1",
        (write_run("foreign", [{"step": 1}]),): "metrics.jsonl",
    }
    before = sorted(tmp_path.rglob("*"))
    for arguments, cause in mistakes.items():
        result = cli("report", *arguments)
        assert (result.code, result.err.count("\n")) == (2, 1) and cause in result.err
    assert sorted(tmp_path.rglob("*")) == before


def test_the_observer_imports_nothing_heavy(write_run):
    run = write_run("run", [{"step": 1, "split": "train", "loss": 1.0}])
    script = (
        "import sys, pathlib, graftwork, graftwork_report as plugin\n"
        "for kind in ('started', 'saved', 'finished'):\n"
        "    plugin.graftwork_event(graftwork.Event(kind, pathlib.Path(sys.argv[1]), 1, 1))\n"
        "print({'torch', 'numpy', 'matplotlib', 'lightning_fabric', 'tensorboard'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True).stdout == "set()\n"
    assert (run / "report.html").exists()
