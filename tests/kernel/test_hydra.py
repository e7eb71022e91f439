"""Config files: several of them, and those that Hydra composes."""

import json
import sys
from typing import Any

import hydra
import pytest
from omegaconf import OmegaConf
from toy import Toy, ToySettings

import graftwork
from graftwork import UserError, resolve_settings

pytestmark = pytest.mark.usefixtures("words")

FILES = {
    "train.yaml": """
defaults:
  - optimizer: fast
  - size: small
  - _self_
length: 2
train:
  steps: ${length}
  evaluate_every: ${train.steps}
task:
  note: ${task.width} wide
""",
    "optimizer/fast.yaml": "name: adamw\nlr: 1e-2\n",
    "optimizer/slow.yaml": "name: sgd\nlr: 1e-4\n",
    "size/small.yaml": "# @package _global_\ntask: {width: 8}\n",
    "size/large.yaml": "# @package _global_\ntask: {width: 32}\ntrain: {batch_size: 4}\n",
    "experiment/long.yaml": "# @package _global_\ndefaults:\n  - override /size: large\ntrain: {seed: 7}\n",
    "experiment/short.yaml": "# @package _global_\ntrain: {steps: 3}\n",
    "schedule/gentle.yaml": "name: cosine\nwarmup: 1\n",
}


@pytest.fixture
def config(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "my conf é" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
    return tmp_path / "my conf é/train.yaml"


def resolve(config, *settings):
    return resolve_settings("toy", config=config, settings=settings)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["optimizer=slow"],
        ["size=large", "length=5"],
        ["+experiment=long"],
        ["+experiment=short"],
        ["+experiment=short", "length=5"],
        ["+schedule=gentle"],
        ["task.width=24", "optimizer.lr=0.5"],
        ["+train.seed=3", "++optimizer.lr=0.5"],
        ["~size", "+task.width=12"],
    ],
)
def test_the_result_is_what_hydra_composes(overrides, config):
    with hydra.initialize_config_dir(str(config.parent), version_base="1.3"):
        theirs = OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)
    del theirs["length"]
    assert resolve(config, *overrides) == resolve_settings("toy", settings=theirs)


def test_groups_and_interpolation(config):
    found = resolve(config, "size=large", "optimizer=slow", "train.steps=9")
    assert (found["task"]["note"], found["train"]["evaluate_every"]) == ("32 wide", 9)
    assert (found["optimizer"]["name"], found["optimizer"]["lr"]) == ("sgd", 1e-4)


@pytest.mark.parametrize(
    ("main", "other", "settings"),
    [
        ("defaults: [_self_, {experiment: short}]\nlength: 10\ntrain: {steps: '${length}'}", {}, []),
        ("defaults: [_self_]\nlength: ???\ntrain: {steps: '${length}'}", {}, ["+experiment=short"]),
        ("defaults: [base, _self_]\ntrain: {steps: 3}", {"base": "length: 10\ntrain: {steps: '${length}'}"}, []),
        ("defaults: [_self_]\nlength: 10\ntrain: {steps: 3}", {"size/own": "train: {steps: '${length}'}"}, []),
        ("defaults: [_self_]\nlength: 3\ntrain: {steps: '${oc.select:length,9}'}", {}, []),
    ],
    ids=["overridden by default", "missing", "in an included file", "in an option not chosen", "through a resolver"],
)
def test_a_variable_stays_one_where_no_setting_uses_it(main, other, settings, config):
    for name, text in {"train": main, **other}.items():
        (config.parent / f"{name}.yaml").write_text(text)
    assert resolve(config, *settings)["train"]["steps"] == 3


def test_a_comment_or_another_config_makes_no_variable(config):
    config.write_text("defaults: [_self_]\nepochs: 3  # ${epochs}\n")
    (config.parent / "other.yaml").write_text("defaults: [_self_]\ntrain: {epochs: '${epochs}'}\n")
    with pytest.raises(UserError, match="epochs: there is no such setting"):
        resolve(config)


def test_an_applications_variable_may_be_unused_too(config):
    with hydra.initialize_config_dir(str(config.parent), version_base="1.3"):
        assert resolve_settings("toy", settings=hydra.compose("train", ["+experiment=short"]))["train"]["steps"] == 3


def test_a_name_that_is_no_option_of_the_group_is_a_component(config):
    assert resolve(config, "optimizer=sgd")["optimizer"]["name"] == "sgd"
    assert resolve(config, "schedule=cosine")["schedule"]["name"] == "cosine"


def test_an_interpolation_sees_a_setting_that_only_the_command_line_has(config):
    config.write_text("defaults: [_self_]\ntask:\n  note: seed ${train.seed}\n")
    assert resolve(config, "train.seed=4")["task"]["note"] == "seed 4"


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "a, b = (c)", "007", r"C:\new\${x}", "???", "no"])
def test_text_on_the_command_line_stays_text_beside_hydra(text, config):
    assert resolve(config, f"task.note={text}")["task"]["note"] == text


def test_a_name_that_hydra_would_not_find_is_explained(config):
    with pytest.raises(UserError, match=r"Name it train\.yaml"):
        resolve(config.rename(config.with_suffix(".yml")))


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ("", ["size=huge"], r"(?s)train.yaml: .*size/huge.*large.*small"),
        ("", ["optimizer=slwo"], 'no optimizer "slwo"'),
        ("device: ${nowhere}\n", [], r"train.yaml: .*nowhere"),
        ("adapter: ???\n", [], r"train.yaml: .*Missing mandatory value: adapter"),
        ("trainer: {epochs: 3}\n", [], r'train.yaml: trainer.epochs: there is no such setting. Did you mean "train'),
        ("adapter: {_target_: os.system}\n", [], r"adapter._target_"),
    ],
)
def test_a_mistake_is_one_message(extra, settings, message, config):
    config.write_text(config.read_text() + extra)
    with pytest.raises(UserError, match=message):
        resolve(config, *settings)


def test_under_hydra_main(config, words, tmp_path, monkeypatch):
    runs = []

    @hydra.main(config_path=str(config.parent), config_name="app", version_base="1.3")
    def main(cfg):
        runs.append(graftwork.train("toy", cfg.data, settings=cfg.graftwork, out=tmp_path / "first"))
        runs.append(graftwork.train("toy", cfg.data, config=config, out=tmp_path / "second"))
        assert hydra.compose("app").data == str(words)  # the application's own context is still there

    (config.parent / "app.yaml").write_text(
        f"defaults:\n  - optimizer@graftwork.optimizer: fast\n  - _self_\ndata: {words}\nwidth: 8\n"
        "graftwork:\n  task:\n    width: ${width}\n    tags: [a, b]\n  train: {steps: 1}\n"
    )
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", f"hydra.run.dir={tmp_path}/outputs"]
    monkeypatch.setattr(sys, "argv", ["app.py", "width=12", *quiet])
    main()
    first, second = (run.manifest()["settings"] for run in runs)
    assert (first["task"]["width"], first["task"]["tags"], first["optimizer"]["lr"]) == (12, ["a", "b"], 1e-2)
    assert second["task"]["note"] == "8 wide"


def test_a_whole_config_of_hydra_with_a_variable_is_settings(config):
    with hydra.initialize_config_dir(str(config.parent), version_base="1.3"):
        composed = hydra.compose("train", ["size=large"])
    assert resolve_settings("toy", settings=composed) == resolve(config, "size=large")
    composed.train.steps = "???"
    with pytest.raises(UserError, match="Missing mandatory value"):
        resolve_settings("toy", settings=composed)


def test_groups_are_axes_of_a_sweep(config, words, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork.spawn", lambda call, **_: [call()])  # spares each trial an import of torch
    command = ["sweep", "toy", "--data", words, "--config", config, "--out", tmp_path / "sweep", "--json"]
    result = cli(*command, "size=small,large", "optimizer=fast,slow", "optimizer.weight_decay=0.5")
    assert result.code == 0, result.err
    trials = [graftwork.RunFolder(trial["run"]).manifest()["settings"] for trial in json.loads(result.out)]
    found = sorted((t["task"]["width"], t["optimizer"]["name"], t["optimizer"]["weight_decay"]) for t in trials)
    assert found == [(8, "adamw", 0.5), (8, "sgd", 0.5), (32, "adamw", 0.5), (32, "sgd", 0.5)]


@pytest.mark.parametrize("others", [[], ["experiment=short,long"]])
def test_a_search_draws_whole_numbers_for_a_variable_that_needs_them(others, config, words, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork.spawn", lambda call, **_: [call()])
    config.write_text(config.read_text() + "rate: 0.1\noptimizer:\n  lr: ${rate}\n")
    command = ["sweep", "toy", "--data", words, "--config", config, "--out", tmp_path / "sweep", "--json"]
    result = cli(*command, "--trials", 2, "length=interval(5,20)", "rate=interval(0.001,0.002)", *others)
    assert result.code == 0, result.err
    for trial in json.loads(result.out):
        drawn, stored = trial["settings"], graftwork.RunFolder(trial["run"]).manifest()["settings"]
        assert drawn["length"].isdigit() and stored["optimizer"]["lr"] == float(drawn["rate"])
        assert stored["train"]["steps"] == (3 if drawn.get("experiment") == "short" else int(drawn["length"]))


def test_configs_merge_in_order_and_data_is_not_dropped(config, words, cli, tmp_path):
    (plain := tmp_path / "plain.yaml").write_text("task: {note: '${cost}', width: 4}\n")
    result = cli("train", "toy", "--data", words, "--config", config, "--config", plain, "--out", tmp_path / "run")
    assert result.code == 0
    stored = graftwork.RunFolder(tmp_path / "run").manifest()["settings"]
    assert (stored["task"]["note"], stored["task"]["width"], stored["train"]["steps"]) == ("${cost}", 4, 2)
    result = cli("check", "toy", "--data", words, "--data", words)
    assert result.code == 2 and "words.jsonl: it is given twice" in result.err


def test_where_a_setting_has_no_type_yaml_gives_it(tmp_path):
    class Loose(Toy):
        class Settings(ToySettings):
            extra: dict[str, Any] = graftwork.setting({}, "Anything.")

    (plain := tmp_path / "plain.yaml").write_text(
        "task:\n  note: false\n  extra: {a: false, b: 'false', c: 1e-3, d: [1, x], e: {f: 2.5}, g: 2024-01-02}\n"
    )
    found = resolve_settings(Loose, config=plain, settings=["task.extra.h=3"])["task"]
    assert found["note"] == "false"
    assert found["extra"] == {
        "a": False,
        "b": "false",
        "c": 1e-3,
        "d": [1, "x"],
        "e": {"f": 2.5},
        "g": "2024-01-02",
        "h": 3,
    }
