import math
import re

import pytest

import graftwork
from graftwork import UserError, resolve_settings

pytestmark = pytest.mark.usefixtures("words")


def resolve(*settings, **options):
    return resolve_settings("toy", settings=list(settings), **options)


def test_each_layer_wins_over_the_one_below(tmp_path):
    (config := tmp_path / "run.yaml").write_text("task:\n  width: 48\n  noise: 1e-3\ntrain.seed: 5\n")
    assert resolve()["train"]["batch_size"] == 8
    assert resolve(preset="wide")["task"]["width"] == 32
    assert resolve(preset="wide", config=config)["task"]["width"] == 48
    resolved = resolve("task.width=64", preset="wide", config=config)
    assert (resolved["task"]["width"], resolved["task"]["noise"], resolved["train"]["seed"]) == (64, 0.001, 5)


def test_a_later_length_replaces_an_earlier_one_and_both_at_once_are_refused():
    train = resolve("train.steps=1e3", preset="wide")["train"]
    assert (train["steps"], train["epochs"]) == (1000, None)
    with pytest.raises(UserError, match="both give the length"):
        resolve("train.steps=1", "train.epochs=1")


def test_another_optimizer_keeps_the_rate_and_drops_what_it_lacks():
    optimizer = resolve("optimizer=sgd", preset="wide")["optimizer"]
    assert (optimizer["name"], optimizer["lr"], "betas" in optimizer) == ("sgd", 0.01, False)
    with pytest.raises(UserError, match=r"optimizer\.betas: there is no such setting"):
        resolve("optimizer=sgd", "optimizer.betas=[0.8,0.9]")


def test_an_adapter_brings_the_tasks_defaults_for_it():
    assert resolve("adapter=lora")["optimizer"]["lr"] == 0.02
    assert resolve("adapter=lora", preset="slow")["optimizer"]["lr"] == 1e-5
    assert resolve("adapter=lora", "adapter=none")["adapter"] is None


@pytest.mark.parametrize(
    "text", ["a b, c=d", "${oc.env:HOME}", "cost ${x}", "???", "é (1) [2] ~/x #3", "007", "no", "1e3", " x "]
)
def test_text_stays_text(text, tmp_path):
    assert resolve(f"task.note={text}")["task"]["note"] == text
    (config := tmp_path / "run.yaml").write_text(f"task: {{note: '{text}', tags: ['{text}']}}", encoding="utf-8")
    task = resolve(config=config)["task"]
    assert (task["note"], task["tags"]) == (text, [text])


def test_lists_and_null():
    assert resolve("task.tags=[no,007, 'a, b']")["task"]["tags"] == ["no", "007", "a, b"]
    assert resolve("task.tags=a,b")["task"]["tags"] == ["a", "b"]
    assert resolve("train.clip_norm=null")["train"]["clip_norm"] is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.batch_sise=4", 'Did you mean "train.batch_size"?'),
        ("+optimizer.lrr=4", 'Did you mean "optimizer.lr"?'),
        ("++trian.steps=4", 'Did you mean "train.steps"?'),
        ("lr=0.1", 'Did you mean "optimizer.lr"?'),
        ("train.batch_size=0", "train.batch_size: input should be greater than or equal to 1"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.lr=1e-4,3e-4", "valid number"),
        ("train.micro_batch_size=some", "train.micro_batch_size:"),
        ("train.steps.x=1", "train.steps.x:"),
        ("optimizer=adamww", 'Did you mean "adamw"?'),
        ("adapter.rank=4", "no adapter is chosen"),
        ("train=4", "this is a group"),
        ("epochs", "Write KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(setting, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolve(setting)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  epoch: 2\n", r"run\.yaml:3: train\.epoch: there is no such setting"),
        ("train:\n  seed: 1\n  seed: 2\n", r"run\.yaml:3: this key is given twice"),
        ("train:\n\tseed: 1\n", r"run\.yaml:2: this is not valid YAML"),
        ("- a\n", "key: value"),
        ("task: &a [*a]", "nested more than"),
        ("a: !!python/object/apply:os.getcwd []", "no such setting"),
    ],
)
def test_a_wrong_config_file_is_named_by_line(text, message, tmp_path):
    (config := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolve(config=config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_file_from_windows(encoding, tmp_path):
    (config := tmp_path / "run.yaml").write_bytes("task:\r\n  note: Größe\r\n".encode(encoding))
    assert resolve(config=config)["task"]["note"] == "Größe"


def test_it_composes_inside_a_hydra_application():
    import hydra

    with hydra.initialize(config_path=None, version_base="1.3"):
        assert resolve()["task"]["width"] == 16
        assert hydra.compose(overrides=["+a=1"]).a == 1


def factors(name, total=10, per_epoch=4, **settings):
    cls = graftwork.component("schedule", name)
    return [cls(cls.Settings(**settings)).factor(step, total, per_epoch) for step in range(total)]


def test_schedules_follow_their_formulas():
    assert factors("constant", warmup=3) == pytest.approx([0.25, 0.5, 0.75] + [1] * 7)
    assert factors("linear", warmup=0.2) == pytest.approx([1 / 3, 2 / 3] + [1 - i / 8 for i in range(8)])
    assert factors("cosine", final=0.1) == pytest.approx(
        [0.1 + 0.45 * (1 + math.cos(math.pi * i / 10)) for i in range(10)]
    )
    assert factors("exponential", gamma=0.5, every=3) == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    assert factors("exponential", gamma=0.5, unit="epoch", warmup=1) == [0.5, 1, 1, 1, *[0.5] * 4, 0.25, 0.25]
