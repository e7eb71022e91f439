import json
import re
import shutil

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from runs import assert_same_curve, assert_same_run, last_checkpoint, lines, snapshot, weights
from torch import nn
from toy import Toy, write_words

import graftwork
from graftwork import Group, Sum, UserError
from graftwork.builtin.optimizers import Sgd
from graftwork.training.phases import Phase


def test_a_step_equals_a_hand_written_one(train, words):
    plain = [
        "task.dropout=0",
        "task.noise=0",
        "train.holdout=0",
        "train.batch_size=43",
        "optimizer=sgd",
        "train.clip_norm=0.1",
    ]
    start, stepped = (
        train("start", "train.steps=0", *plain),
        train("stepped", "train.steps=1", "train.micro_batch_size=5", *plain),
    )

    model, letters = start.model, start.task.assets["letters"]
    errors, spellings = [], []
    for row in map(json.loads, words.read_text().splitlines()):
        ids = torch.tensor([letters.index(letter) for letter in row["text"]])
        states = model(ids, graftwork.Packing([len(ids)]))
        errors.append((model.head(states.mean(0)) - row["share"]).square())
        spellings.append(F.cross_entropy(model.spell(states), ids, reduction="none"))
    loss = torch.cat(errors).mean() + 0.5 * torch.cat(spellings).mean() + 1e-3 * model.head.weight.square().sum()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    (line,) = lines(stepped)
    assert norm > 0.1
    assert (line["loss"], line["grad_norm"], line["examples"]) == pytest.approx(
        (loss.item(), norm.item(), 43), rel=1e-4
    )
    torch.testing.assert_close(weights(stepped), {n: p.detach() - 0.01 * p.grad for n, p in model.named_parameters()})


@pytest.mark.parametrize("task", ["toy", "pairs"])
@pytest.mark.parametrize("change", ["train.micro_batch_size=3", "train.micro_batch_size=1", "train.recompute=true"])
def test_memory_settings_change_no_metric(train, task, change):
    common = ["task.dropout=0", "optimizer=sgd"]
    assert_same_curve(train("whole", *common, task=task), train("divided", *common, change, task=task), 1e-4)


def test_recomputing_draws_the_same_dropout(train):
    assert_same_curve(
        train("kept", "optimizer=sgd"), train("recomputed", "optimizer=sgd", "train.recompute=true"), 1e-5
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_autocasts_and_leaves_weights_and_batches_in_fp32(train, precision):
    seen = set()

    class Watching(Toy):
        def loss(self, model, batch, step):
            seen.add((batch[2].dtype, model.head(model.embed.weight).dtype))
            return super().loss(model, batch, step)

    run = train("run", f"train.precision={precision}", "train.epochs=4", task=Watching)
    assert seen == {(torch.float32, {"bf16": torch.bfloat16, "fp16": torch.float16}[precision])}
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float32}
    assert lines(run, "train")[-1]["loss"] < lines(run, "train")[0]["loss"]


def test_collate_runs_without_autocast_in_validation_as_in_training(train):
    seen = set()

    class Watching(Toy):
        def collate(self, items, dataset):
            seen.add((dataset.split, (torch.ones(2, 2) @ torch.ones(2, 2)).dtype))
            return super().collate(items, dataset)

    train("run", "train.precision=bf16", "train.steps=1", task=Watching)
    assert seen == {("train", torch.float32), ("val", torch.float32)}


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.average=0.9", "optimizer=radam", "schedule=cosine"],
        ["train.precision=fp16"],
        ["adapter=lora", "adapter.dropout=0.1"],
    ],
)
def test_pausing_after_every_step_changes_nothing(train, settings):
    task = "toy" if settings else "pairs"
    settings = [*settings, "train.steps=8", "train.log_every=3", "train.evaluate_every=4"]
    run = train("paused", *settings, "train.minutes=1e-9", task=task)
    for step in range(1, 8):
        assert (run.manifest()["status"], max(run.checkpoints())) == ("paused", step)
        run = graftwork.resume(run.path, settings=["train.minutes=1e-9"])
    assert run.manifest()["status"] == "finished"
    assert_same_run(run, train("whole", *settings, task=task))


class Scripted(Toy):
    monitor = graftwork.Monitor("score", "max")

    def evaluate(self, model, dataset, context):
        return graftwork.Evaluation({"score": [3, 3, 2, 1, float("nan"), 9][context.epoch]}, {"a.png": b"x"})


def test_the_best_is_kept_and_patience_ends_the_run(train):
    run = train("run", "train.epochs=6", "train.patience=3", "train.keep=1", "train.checkpoint_every=1", task=Scripted)
    assert (run.best(), run.step, list(run.checkpoints())) == ((12, 3), 12, [12, 30])
    assert [line["score"] for line in lines(run, "val")] == [3, 3, 2, 1, None]
    assert lines(run, "val")[1]["loss"] < lines(run, "val")[0]["loss"]  # which settled the tie
    assert (run.manifest()["status"], (run.path / "media/step-00000030/a.png").read_bytes()) == ("finished", b"x")


def test_a_checkpoint_is_taken_by_the_clock(train):
    quiet = ["train.steps=3", "train.evaluate_every=0", "train.keep=9"]
    assert list(train("default", *quiet).checkpoints()) == [3]
    assert list(train("often", *quiet, "train.checkpoint_minutes=1e-9").checkpoints()) == [1, 2, 3]


def test_the_average_follows_its_formula_and_is_what_is_used(train):
    run = train("run", "train.steps=4", "train.average=0.2", "train.checkpoint_every=1", "train.keep=9")
    expected = weights(train("start", "train.steps=0"))["head.weight"]
    for step, checkpoint in run.checkpoints().items():
        decay = min(0.2, step / (step + 9))
        expected = (
            decay * expected
            + (1 - decay) * safetensors.torch.load_file(checkpoint / "model.safetensors")["head.weight"]
        )
    torch.testing.assert_close(run.model.head.weight.detach(), expected)
    assert run.evaluate(run.manifest()["data"]["path"], "val")["loss"] == pytest.approx(lines(run, "val")[-1]["loss"])


def test_a_term_with_count_zero_is_zero_and_weight_zero_is_only_logged(train):
    class Sparse(Toy):
        def counts(self, batch):
            return {"none": 0}

        def loss(self, model, batch, step):
            error = super().loss(model, batch, step)["error"]
            return {"error": error, "none": Sum(error[:0].sum()), "seen": Sum(torch.tensor(2.0 * len(error)), 0)}

        def penalty(self, model):
            return None

    (line,) = lines(train("run", "train.steps=1", "train.log_grad_norms=true", task=Sparse), "train")
    assert (line["none"], line["seen"], line["loss"]) == (0, 2, line["error"])
    assert sum(v**2 for k, v in line.items() if k.startswith("grad_norm/")) == pytest.approx(line["grad_norm"] ** 2)


def test_biases_and_norms_get_no_decay_by_type_and_groups_get_their_rate():
    class OddRMSNorm(nn.Linear):
        pass

    class Grouping(Toy):
        def parameter_groups(self, model):
            return [Group(model["head"].parameters(), lr=0.5)]

    layers = {
        "norm_like": nn.Linear(1, 1),
        "scale": nn.GroupNorm(1, 1),
        "own": OddRMSNorm(1, 1, False),
        "head": nn.Linear(1, 1),
    }
    model = nn.ModuleDict(layers | {"frozen": nn.Linear(1, 1).requires_grad_(False)})
    phase = Phase(None, Group(model.parameters()), Sgd(Sgd.Settings(lr=0.1, weight_decay=0.3)))
    phase.include({n: p for n, p in model.named_parameters() if p.requires_grad}, Grouping(None, None, None), model)
    groups = phase.optimizer.param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert {(g["lr"], g["weight_decay"]): [names[p] for p in g["params"]] for g in groups} == {
        (0.1, 0.3): ["norm_like.weight"],
        (0.1, 0.0): ["norm_like.bias", "scale.weight", "scale.bias", "own.weight"],
        (0.5, 0.3): ["head.weight"],
        (0.5, 0.0): ["head.bias"],
    }


def test_a_run_as_base_grows_and_only_new_rows_train_beside_the_adapter(train, tmp_path):
    base = train("base", "task.width=8")
    old, more = base.model.embed.weight.detach(), write_words(tmp_path / "more.jsonl", letters="abxy")
    run = train("run", "adapter=lora", "adapter.targets=qkv", base=base.path, data=more)
    shutil.rmtree(base.path)

    merged, start = run.merged(), train("start", "train.steps=0", base=run.path, data=more)
    assert run.task.assets["letters"] == [*"abcdefgh", *"xy"]
    assert torch.equal(merged.embed.weight[:8], old)
    assert merged.spell.weight is merged.embed.weight
    assert [tuple(t.shape) for name, t in weights(run).items() if "lora_" not in name] == [(2, 8)]
    assert all(8 not in t.shape[:1] or "lora" in name for name, t in weights(run, "optimizer").items())
    assert start.predict("xyab")[0].values == pytest.approx(run.predict("xyab")[0].values, abs=1e-5)
    with pytest.raises(UserError, match=r"task\.width: the base model was built with 8"):
        train("wider", "task.width=16", base=run.path)


def test_a_base_whose_adapter_parted_a_tie_keeps_both_weights(train):
    adapted = train("adapted", "adapter=lora", "adapter.targets=embed,spell", base=train("base").path)
    merged, copy = adapted.merged(), train("copy", "train.steps=0", base=adapted.path).model
    assert not torch.equal(merged.embed.weight, merged.spell.weight)
    torch.testing.assert_close(copy.state_dict(), merged.state_dict())


def test_resume_changes_length_and_cadence_and_nothing_else(train, cli):
    run = train("run", "train.epochs=1")
    before = snapshot(run.path)
    finished = cli("resume", run.path)
    assert (finished.code, "is finished" in finished.err) == (0, True)
    for setting in (
        "optimizer.lr=1",
        "train.batch_size=4",
        "task.dropout=0",
        "optimizer=sgd",
        "adapter=lora",
        "train.steps=2",
    ):
        result = cli("resume", run.path, setting)
        assert (result.code, setting.partition("=")[0] in result.err) == (2, True)
    assert snapshot(run.path) == before
    assert cli("resume", run.path, "train.steps=9", "train.micro_batch_size=2", "device.threads=1").code == 0
    assert last_checkpoint(run).name == "step-00000009"


def test_data_is_prepared_once_and_again_when_it_or_the_cache_changes(train, words, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path / "cache"))
    calls, prepare = [], Toy.prepare
    monkeypatch.setattr(Toy, "prepare", lambda self, examples: calls.append(1) or prepare(self, examples))
    train("first", "train.steps=1")
    train("second", "train.steps=1", data=shutil.copy(words, tmp_path / "copy.txt"))
    assert len(calls) == 2  # train and val
    next((tmp_path / "cache").rglob("*.values")).unlink()
    train("third", "train.steps=1")
    train("fourth", "train.steps=1", data=write_words(words, seed=1))
    assert len(calls) == 6


def test_batch_norm_gets_a_warning_and_a_bare_mean_an_error(train, capsys):
    class Normed(Toy):
        def build(self):
            model = super().build()
            model.extra = nn.BatchNorm1d(2)
            return model

        def loss(self, model, batch, step):
            return super().loss(model, batch, step)["error"].mean()

    with pytest.raises(UserError, match="A mean cannot be added up"):
        train("run", "train.micro_batch_size=2", task=Normed)
    assert "BatchNorm" in capsys.readouterr().err


def test_placement_keeps_each_containers_type():
    from collections import OrderedDict, namedtuple

    from graftwork import to_device

    pair = namedtuple("pair", "a b")
    moved = to_device(OrderedDict(x=pair(torch.ones(1), [graftwork.Packing([1]), "text"])), torch.device("meta"))
    assert (type(moved), type(moved["x"])) == (OrderedDict, pair)
    assert (moved["x"].a.is_meta, moved["x"].b[0].device.type, moved["x"].b[1]) == (True, "meta", "text")


def test_evaluate_says_when_its_examples_trained_or_chose_the_checkpoint(train, words, tmp_path, capsys):
    run = train("run", "train.steps=2")
    (mixed := tmp_path / "mixed.jsonl").write_text(words.read_text() + '{"text": "abcabcabcabcabc", "share": 0.3}\n')
    fresh = write_words(tmp_path / "fresh.jsonl", count=3, letters="ab", seed=5)
    said = {}
    for data in (words, mixed, fresh):
        capsys.readouterr()
        run.evaluate(data)
        said[data] = capsys.readouterr().err
    assert "Data: 2 examples of val" in said[words] and "chose the checkpoint" in said[words]
    assert "has trained on 41 of these 44" in said[mixed]
    assert "flatter" not in said[fresh]


def test_a_wrong_monitor_is_refused_by_check_and_before_step_1(train, words, tmp_path):
    class Misspelt(Toy):
        monitor = graftwork.Monitor("eror")

    steps = []
    with pytest.raises(UserError, match='Did you mean "error"'):
        graftwork.check(Misspelt, words)
    with pytest.raises(UserError, match='Did you mean "error"'):
        train("run", task=Misspelt, callbacks=[lambda event: steps.append(event.step)])
    assert steps == [] and not (tmp_path / "run").exists()


def test_the_console_shows_only_losses_that_are_logged(train, capsys, monkeypatch):
    monkeypatch.setattr("graftwork.builtin.display._QUIET_SECONDS", 0)
    logged = [f"{line['loss']:.4f}" for line in lines(train("run", "train.steps=7", "train.log_every=3"), "train")]
    shown = re.findall(r"step \d/7  loss (\S+)", capsys.readouterr().err)
    assert shown == [logged[0]] * 3 + [logged[1], logged[2]]


def test_unfreeze_trains_and_saves_a_module_beside_an_adapter(train):
    base = train("base", "train.steps=1")
    settings = ["adapter=lora", "adapter.targets=qkv", "train.steps=2", "train.evaluate_every=0"]
    before, after = base.merged(), train("run", *settings, "train.unfreeze=head", base=base.path).merged()
    assert not torch.equal(before.head.weight, after.head.weight)
    assert torch.equal(before.embed.weight, after.embed.weight)
    with pytest.raises(UserError, match=r'train\.unfreeze: "haed" matches no module .* Did you mean "head"'):
        train("wrong", *settings, "train.unfreeze=haed", base=base.path)
