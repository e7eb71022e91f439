import json
import re
import shutil

import pytest
from runs import lines, snapshot
from toy import Toy, write_words

import graftwork
from graftwork import Output


def test_train_says_what_it_is_about_to_do_and_prints_the_run(words, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("train", "toy", "--data", words, "device=cpu")
    assert re.fullmatch(r"runs/toy-\d{8}-\d{6}\n", result.out)
    for fact in ("41 train, 2 val", "Device: cpu", "precision fp32", "1,841 trainable (7.4 kB)", "examples/s", "left"):
        assert fact in result.err
    assert set(lines(result.out.strip())[0]) == {
        "step",
        "split",
        "loss",
        "error",
        "letters",
        "penalty",
        "grad_norm",
        "lr",
        "examples",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toy", "--data", "absent.jsonl"], "--data absent.jsonl: there is no such file"),
        (["tyo", "--data", "words.jsonl"], 'Did you mean "toy"?'),
        (["toy", "--data", "absent.jsonl", "task.widht=3"], 'Did you mean "task.width"?'),
        (["toy", "--data", "words.jsonl", "--preset", "wid"], 'Did you mean "wide"?'),
        (["toy", "--data", "words.jsonl", "--base", "nowhere"], "--base nowhere: there is no such file"),
        (["toy", "--data", "words.jsonl", "--base", "."], "inside the base model's folder"),
        (["toy", "--data", "words.jsonl", "--config", "absent.yaml"], "absent.yaml: there is no such file"),
        (["toy", "--data", "words.jsonl", "adapter=lora", "adapter.targets=qvk"], "blocks.*.qkv"),
        (["toy", "--data", "words.jsonl", "device=mps", "device.memory_fraction=2"], "less than or equal to 1"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_no_run(arguments, message, words, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("train", *arguments, "--out", "run")
    assert (result.code, result.out, result.err.count("Error:"), "Traceback" in result.err) == (2, "", 1, False)
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("show", "nothing", "--debug").err


def test_an_occupied_or_unwritable_out_is_refused_untouched(train, words, cli):
    before = snapshot(run := train("run").path)
    occupied, unwritable = (cli("train", "toy", "--data", words, "--out", out) for out in (run, words / "run"))
    assert (occupied.code, "graftwork resume" in occupied.err, snapshot(run) == before) == (2, True, True)
    assert (unwritable.code, "cannot write" in unwritable.err) == (2, True)


def test_all_bad_rows_are_told_together_and_skip_bad_lists_them(words, cli, tmp_path):
    words.write_text(
        '{"text": "a!", "share": 0}\n{"text": ""\n' + '{"text": "", "share": 1}\n' * 10 + words.read_text()
    )
    for command in ("check", "train"):
        result = cli(command, "toy", "--data", words, "--out", tmp_path / "run")
        assert (result.code, re.findall(r"words.jsonl:(\d+): ", result.err)) == (2, [str(n) for n in range(1, 11)])
        assert "unknown letters" in result.err
        assert "12 bad rows in all" in result.err
    assert cli("train", "toy", "--data", words, "--out", tmp_path / "run", "--skip-bad").code == 0
    assert len((tmp_path / "run/skipped.txt").read_text().splitlines()) == 12
    assert cli("resume", tmp_path / "run", "train.epochs=2").code == 0


def test_check_reports_the_data_and_a_real_step(words, cli, tmp_path):
    rows = words.read_text().splitlines(keepends=True)
    words.write_text("".join(rows + rows[:2]))
    (val := tmp_path / "val.jsonl").write_text("".join(rows[5:8]))
    result = cli("check", "toy", "--data", words, "--val", val, "--json")
    found = json.loads(result.out)
    assert (found["examples"], found["duplicates"], found["in_train_and_val"]) == (
        {"train": 45, "val": 3, "total": 48},
        2,
        3,
    )
    assert (found["steps"], len(found["shown"]), found["lengths"]["max"]) == (6, 3, 12)
    assert min(found["peak_memory_bytes"], found["estimated_seconds"], found["loss"]) > 0
    assert "Warning: 3 validation examples are in the training data" in result.err
    assert "Estimated time" in cli("check", "toy", "--data", words).out


def test_the_fingerprint_follows_content_and_order_alone(words, tmp_path):
    def fingerprint(path):
        return graftwork.check("toy", path, data_only=True)["fingerprint"]

    rows = [json.loads(line) for line in words.read_text().splitlines()]
    for name, order in (("same.csv", rows), ("reversed.csv", rows[::-1])):
        (tmp_path / name).write_text(
            "Share;Text\r\n" + "".join(f"{row['share']};{row['text']}\r\n" for row in order), "utf-16"
        )
    assert fingerprint(words) == fingerprint(tmp_path / "same.csv") != fingerprint(tmp_path / "reversed.csv")


@pytest.mark.parametrize(
    ("count", "expected"), [(1, {"train": 1}), (2, {"train": 1, "val": 1}), (200, {"train": 190, "val": 10})]
)
def test_validation_is_held_out_of_any_amount_of_data(count, expected, words):
    assert graftwork.check("toy", write_words(words, count), data_only=True)["examples"] == expected | {"total": count}


def test_the_only_example_with_a_label_is_never_held_out(train):
    class Labelled(Toy):
        def read(self, source):
            for number in range(20):
                yield graftwork.Example(
                    {"text": f"a{chr(98 + number // 2)}", "share": number}, labels=[str(number // 2)]
                )

    assert train("run", "train.holdout=0.9", task=Labelled).manifest()["data"]["examples"] == {"train": 10, "val": 10}


def test_a_moved_run_evaluates_and_predicts(train, words, cli, tmp_path):
    run = shutil.move(train("run", "train.epochs=2", "train.checkpoint_every=5").path, tmp_path / "moved é")
    figures = json.loads(cli("evaluate", run, "--data", words, "--checkpoint", "last", "--json").out)
    assert figures["loss"] == pytest.approx(lines(run, "val")[-1]["loss"])
    other = write_words(tmp_path / "other.jsonl", count=7, seed=3)
    assert "7 examples" in cli("evaluate", run, "--data", other, "--split", "test").err
    assert "no such split" in cli("evaluate", run, "--data", words, "--split", "test").err
    assert "Choose best, last, or a step" in cli("predict", run, "--text", "a", "--checkpoint", "3").err

    words.unlink()
    (tmp_path / "rows.csv").write_text("Text;ID\nabc;007\nbad;x\n")
    (tmp_path / "rows.txt").write_text("abc\n\nbad\n")
    table, plain = (
        [json.loads(line) for line in cli("predict", run, "--input", tmp_path / name).out.splitlines()]
        for name in ("rows.csv", "rows.txt")
    )
    assert ([row["id"] for row in table], [row["share"] for row in table]) == (
        ["007", "x"],
        [row["share"] for row in plain],
    )


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("train toy --data words --precision bf16", "as train.precision=VALUE"),
        ("train toy --data words --device cpu", "as device=VALUE"),
        ("train toy --data words --prset small", 'Did you mean "--preset"'),
        ("predict run --text a --speaker theo", "as speaker=VALUE"),
        ("predict run --text a device=cpu", "Write --device cpu."),
        ("evaluate run --data words.jsonl train.precision=bf16", "Write --precision bf16."),
    ],
)
def test_a_flag_for_a_setting_or_the_reverse_gets_the_other_form(cli, train, arguments, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if fix.startswith("Write"):
        train("run", "train.steps=1")
    result = cli(*arguments.split())
    assert result.code == 2 and fix in result.err


def test_replacing_earlier_predictions_is_said(train, cli, tmp_path):
    command = ["predict", train("run").path, "--text", "abc", "--out", tmp_path / "said"]
    assert ["This replaced" in cli(*command).err for _ in range(2)] == [False, True]


def test_the_validation_split_of_a_runs_data_is_its_val_file(train, words, tmp_path):
    run = train("run", val=write_words(tmp_path / "val.jsonl", count=5, seed=2))
    assert run.evaluate(words, "val")["loss"] == pytest.approx(lines(run, "val")[-1]["loss"])


def test_a_rows_id_never_leads_out_of_the_folder_or_over_another_row(train, cli, tmp_path):
    class Speaking(Toy):
        def predict(self, model, rows, options):
            return [Output(files={".wav": row.text("text").encode()}) for row in rows]

    ids = ["../x", "/etc/y", "a", "A", "..", "b\\c", "z" * 999]
    (rows := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"id": name, "text": name}) for name in ids))
    assert cli("predict", train("run", task=Speaking).path, "--input", rows, "--out", tmp_path / "out/said").code == 0
    assert sorted(path.read_text() for path in (tmp_path / "out/said").glob("*.wav")) == sorted(ids)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["said"]


def test_an_export_that_differs_is_not_written(train, cli, tmp_path):
    class Exporting(Toy):
        def exporters(self):
            class Text(graftwork.Exporter):
                def write(self, run, path):
                    path.write_text("weights")

                def verify(self, run, path):
                    return float("nan") if path.suffix == ".bad" else 0.0

            return {"text": Text()}

    run, out = train("run", task=Exporting).path, tmp_path / "out"
    codes = [cli("export", run, "--format", "text", "--out", out / name).code for name in ("a.bad", "a.txt", "a.txt")]
    assert (codes, [path.name for path in out.glob("[!.]*")]) == ([2, 0, 0], ["a.txt"])


def test_show_gives_settings_defaults_and_presets(words, cli):
    shown = cli("show", "toy").out
    assert all(part in shown for part in ("task.width=16", "Width of the model.", "Preset wide", "optimizer.lr=0.01"))
    assert "train.batch_size=32" in cli("show", "train").out


def test_a_folder_that_is_no_run_is_named(cli, tmp_path):
    for command in (["resume"], ["predict", "--text", "a"], ["export", "--format", "a", "--out", "b"]):
        result = cli(command[0], tmp_path, *command[1:])
        assert (result.code, "not a run" in result.err, list(tmp_path.iterdir())) == (2, True, [])
