import base64
import errno
import json
import os
import re
import shutil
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
from graftwork_report.privacy import shareable_text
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
def test_thinning_equals_numpy_over_equal_buckets(chunks):
    curve, values = Curve(6), []
    for chunk in chunks:
        curve.extend(range(len(values), len(values) + len(chunk)), chunk)
        values += chunk
    width = next(2**power for power in range(9) if 6 * 2**power >= len(values))
    parts = [values[start : start + width] for start in range(0, len(values), width)]
    found = [(s.first_step, s.low, s.high, pytest.approx(s.mean, abs=1e-6)) for s in curve.buckets]
    assert found == [(n * width, min(part), max(part), np.mean(part)) for n, part in enumerate(parts)]


@given(st.lists(st.floats() | st.sampled_from([0.0, 1e-320, 1e308, 1.0, 1 + 1e-15]), min_size=1, max_size=9))
def test_any_values_are_drawn_inside_the_chart(values):
    curve = Curve(4)
    curve.extend(range(len(values)), values)
    draw = templates().get_template("parts.html").module.chart
    drawing = parse(draw(Chart("x", [Line("x", curve, 0)], len(values), alone=True)))
    assert (drawing.find(".//polyline") is not None) == bool(curve.buckets)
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
        (run, "--out", run / "run.json" / "x.html"): "this is a file",
        (damaged,): "metrics.jsonl:1",
        (write_run("foreign", [{"step": 1}]),): "metrics.jsonl",
    }
    before = sorted(tmp_path.rglob("*"))
    for arguments, cause in mistakes.items():
        result = cli("report", *arguments)
        assert (result.code, result.err.count("\n")) == (2, 1) and cause in result.err
    assert sorted(tmp_path.rglob("*")) == before


def test_only_an_unchanged_report_is_replaced(write_run, cli, tmp_path):
    run, out = write_run("run"), tmp_path / "page.html"
    out.write_text("<html>my page</html>")
    assert cli("report", run, "--out", out).code == 2 and out.read_text() == "<html>my page</html>"

    out.unlink()
    assert cli("report", run, "--out", out).code == 0
    (run / "metrics.jsonl").write_text('{"step": 1, "split": "train", "loss": 2.0}\n')
    assert cli("report", run, "--out", out).code == 0
    assert curves(read(out)) == {("loss", "training"): [[1, 2]]}

    edited = out.read_text(encoding="utf-8").replace("</h1>", "</h1><p>My remarks</p>").encode()
    for page in (out, tmp_path / "copy.html"):
        page.write_bytes(edited)
        assert cli("report", run, "--out", page).code == 2 and page.read_bytes() == edited


def test_a_full_disk_keeps_the_earlier_page(write_run, cli, monkeypatch):
    run = write_run("run")
    cli("report", run)
    (run / "metrics.jsonl").write_text('{"step": 1, "split": "train", "loss": 2.0}\n')
    before = {file: file.read_bytes() for file in run.iterdir()}

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert "No space left" in cli("report", run).err
    assert {file: file.read_bytes() for file in run.iterdir()} == before
    assert cli("report", run).code == 0 and curves(read(run / "report.html"))


def test_a_run_that_ends_keeps_an_edited_report(train, cli):
    page = train("train.minutes=1e-12").path / "report.html"
    page.write_bytes(edited := page.read_bytes() + b"<p>My remarks</p>")
    resumed = cli("resume", page.parent)
    assert resumed.code == 0 and "No report was written" in resumed.err and page.read_bytes() == edited


def test_a_page_of_the_first_release_is_updated_and_kept(write_run, cli):
    run = write_run("run")
    old = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>run · graftwork</title>\n'
    ).encode()
    (run / "report.html").write_bytes(old)
    assert cli("report", run).code == cli("report", run).code == 0
    assert pairs(read(run / "report.html"))["status"] == "running"
    assert (run / "report-earlier.html").read_bytes() == old


def test_a_page_holds_no_folders_and_no_secrets(write_run, cli, tmp_path):
    home = "/home/ann smith/private"
    settings = {"file": f"{home}/state.pt", "api_key": "s3cret", "max_tokens": 7, "url": "https://ann:s3cret@host/a"}
    run = write_run("run", headers={"Authorization": "s3cret", "files": [f"{home}/b.txt"]}, **settings)
    manifest = json.loads((run / "run.json").read_text())
    manifest["base"] = {"given": f"{home}/model"}
    manifest["data"] = {"path": f"{home}/a.csv", "val": r"C:\Users\ann smith\v.csv", "others": [f"{home}/b.csv"]}
    manifest["settings"]["task"]["vocoder"] = {"weights": None, "hf_token": None}
    (run / "run.json").write_text(json.dumps(manifest))
    (run / "assets").mkdir()
    (run / "assets/vocoder.json").write_text(json.dumps({"weights": f"{home}/v.pt", "hf_token": "s3cret"}))
    for folder in (run / "evaluations/test", run / "media/step-00000001"):
        folder.mkdir(parents=True)
        (folder / "rows.jsonl").write_text(json.dumps({"place": f"{home}/a.csv:3", "clips": [f"{home}/1.wav"]}))
        (folder / "error.txt").write_text(f"cannot read {home}/2.wav: it is empty")
    nested = write_run(str(run.relative_to(run.anchor)))  # so that only the whole path tells the two runs apart

    assert cli("report", run).code == cli("report", run, nested, "--out", tmp_path / "both.html").code == 0
    for page in (run / "report.html", tmp_path / "both.html"):
        assert not re.search("ann|smith|private|s3cret", text(read(page).find("body")).replace("cannot", ""))
    assert not any(os.path.isabs(row["run"]) for row in table(read(tmp_path / "both.html")))
    page = read(run / "report.html")
    shown = [pairs(page)[key] for key in ("--data", "--val", "--base", "optimizer.api_key", "optimizer.max_tokens")]
    assert shown == ["…/a.csv", "…/v.csv", "…/model", "(hidden)", "7"]
    assert table(page)[0]["place"] == "…/a.csv:3" and "cannot read …/2.wav: it is empty" in text(page)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("'/a/b.txt' and '/c/d e/f.txt'", "'…/b.txt' and '…/f.txt'"),
        ("file:///srv/x/y ~/data/z ../../home/ann/w", "…/y …/z …/w"),
        (r"\\server\share\a.csv", "…/a.csv"),
        ("https://host/a/b?signature=abc then", "https://host/a/b?(hidden) then"),
        ("org/model, docs/a/b.md, and/or 1/2/2024, /həˈloʊ/ said /wɜːld/.", None),
    ],
)
def test_folders_are_cut_from_paths_and_other_text_stays(given, shown):
    assert shareable_text(given) == (shown or given)


@pytest.mark.parametrize("linked", ["run.json", "metrics.jsonl", "assets/group.json", "assets", "evaluations", "."])
def test_a_link_is_read_only_when_asked(linked, write_run, cli, tmp_path):
    outside = write_run("outside", [{"step": 1, "split": "train", "loss": 1}], note="plain")
    manifest = json.loads((outside / "run.json").read_text())
    manifest["settings"]["task"]["group"] = {"value": None}
    (outside / "run.json").write_text(json.dumps(manifest))
    for name in ("assets/group.json", "evaluations/test/a.txt"):
        (outside / name).parent.mkdir(parents=True)
        (outside / name).write_text('{"value": "plain"}')
    run = shutil.copytree(outside, tmp_path / "runs/run")
    for file in filter(os.path.isfile, outside.rglob("*")):
        file.write_text(file.read_text().replace("plain", "private").replace("loss", "private"))
    (run / linked).rename(tmp_path / "replaced")
    (run / linked).symlink_to(outside / linked)

    out = tmp_path / "page.html"
    assert "--follow-links" in cli("report", run.parent, "--out", out).err
    assert not out.exists() or "private" not in text(read(out))
    assert cli("report", run.parent, "--out", out, "--follow-links").code == 0 and "private" in text(read(out))


def test_a_link_within_the_run_is_read_unless_it_leads_to_a_hidden_file(write_run, cli):
    run = write_run("run")
    (run / "evaluations/test").mkdir(parents=True)
    for link, target in [("a.txt", "notes.txt"), ("b.txt", ".env")]:
        (run / target).write_text(f"the text of {target}")
        (run / "evaluations/test" / link).symlink_to(run / target)
    assert "b.txt" in cli("report", run).err
    shown = text(read(run / "report.html"))
    assert "the text of notes.txt" in shown and ".env" not in shown


def test_a_runs_own_page_is_not_written_through_a_link(write_run, cli, tmp_path):
    (write_run("run") / "report.html").symlink_to(tmp_path / "elsewhere.html")
    assert "this is a link" in cli("report", tmp_path / "run").err and not (tmp_path / "elsewhere.html").exists()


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
