"""Phases, thawing, augmentation, references, `after_step` and callbacks, each against plain PyTorch or a formula."""

import copy
import itertools
import random
import threading
from typing import ClassVar

import numpy as np
import pytest
import torch
from runs import assert_same_curve, assert_same_run, lines, weights
from torch import nn
from toy import Toy

import graftwork
from graftwork import Group, UserError

PLAIN = ["task.dropout=0", "train.evaluate_every=0", "train.holdout=0", "train.clip_norm=null", "schedule=constant"]
PAUSE = "train.minutes=1e-9"


class Line(Toy):
    """Two layers, on the word's share alone."""

    def build(self):
        return nn.ModuleDict({"first": nn.Linear(1, 4), "second": nn.Linear(4, 1)})

    def blocks(self, model):
        return ()

    def collate(self, items, dataset):
        return torch.tensor([[item["share"]] for item in items]).float()

    def counts(self, batch):
        return {}

    def penalty(self, model):
        return None

    def answer(self, model, batch):
        return model["second"](model["first"](batch).tanh())[:, 0]

    def loss(self, model, batch, step):
        return (self.answer(model, batch) - 1).square()


class Alternating(Line):
    def phases(self, model):
        return {"up": model["first"].parameters(), "down": Group(model["second"].parameters(), lr=0.03)}

    def loss(self, model, batch, step):
        if step.phase == "up":
            return (self.answer(model, batch) - 1).square()
        batch = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.answer(model, batch).sum(), batch, create_graph=True)
        return {"fit": (self.answer(model, batch) + 1).square(), "slope": slope.square()[:, 0]}


class Thawing(Line):
    def build(self):
        model = super().build()
        model["first"].requires_grad_(False)
        return model

    def before_epoch(self, model, dataset, context):
        model["first"].requires_grad_(context.epoch >= 1)
        model["second"].requires_grad_(context.epoch != 2)
        return {}


class Noisy(Toy):
    threads: ClassVar = set()

    def augment(self, item, generator):
        self.threads.add(threading.current_thread())
        draws = (
            random.random() + np.random.random() + torch.rand(()).item() + torch.rand((), generator=generator).item()
        )
        return item | {"share": item["share"] + draws}


class Taught(Line):
    def build(self):
        model = super().build()
        model["teacher"] = copy.deepcopy(model["second"]).requires_grad_(False)
        return model

    def after_step(self, model, step):
        model["second"].weight.clamp_(-0.1, 0.1)
        model["teacher"].weight.data.lerp_(model["second"].weight, 0.5)


def in_pieces(train, name, *settings, **options):
    run = train(name, *settings, PAUSE, **options)
    while run.manifest()["status"] != "finished":
        run = graftwork.resume(run.path, settings=[PAUSE])
    return run


def test_phases_equal_a_loop_written_by_hand(train):
    settings = [*PLAIN, "train.batch_size=43", "optimizer=adam"]
    start = train("start", *settings, "train.steps=0", task=Alternating)
    run = train("run", *settings, "train.steps=4", "train.micro_batch_size=10", task=Alternating)
    model, task = start.model, start.task
    batch = task.collate(list(start.dataset(start.manifest()["data"]["path"], "all")), None)
    optimizers = {"up": torch.optim.Adam(model["first"].parameters(), 0.01)}
    optimizers["down"] = torch.optim.Adam(model["second"].parameters(), 0.03)
    for _ in range(4):
        for phase, optimizer in optimizers.items():
            losses = task.loss(model, batch, type("Step", (), {"phase": phase}))
            model.zero_grad()
            (losses if phase == "up" else sum(losses.values())).mean().backward()
            optimizer.step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert {"up/loss", "down/fit", "down/slope"} <= lines(run)[0].keys()


@pytest.mark.parametrize("task", [Alternating, Thawing, Noisy, Taught])
def test_each_resumes_exactly(train, task):
    base = train("base", "train.steps=1", task=task).path  # so that frozen weights are not saved anyway
    settings = ["train.batch_size=21", "train.epochs=4", "train.evaluate_every=1", "train.average=0.5"]
    whole = train("whole", *settings, task=task, base=base)
    assert_same_run(in_pieces(train, "pieces", *settings, task=task, base=base), whole)


@pytest.mark.parametrize(("task", "strategy"), [("Alternating", "ddp"), ("Thawing", "ddp"), ("Thawing", "fsdp")])
def test_two_processes_agree_with_one(train, task, strategy):
    graftwork.register(__file__)
    settings, layout = ["train.batch_size=21", "train.epochs=4"], ["train.processes=2", f"train.strategy={strategy}"]
    options = {"task": task.lower(), "callbacks": [lambda event: event.log("twice", 2 * event.step)]}
    two = train("two", *settings, *layout, **options)
    assert_same_curve(train("one", *settings, **options), two)
    assert lines(two)[-1]["twice"] == 16


@pytest.mark.parametrize(
    ("sets", "cause"), [(["first"], "second.weight is in no phase"), (["first", "second", ""], 'in "first" and ""')]
)
def test_each_weight_is_in_one_phase(train, sets, cause):
    class Unclear(Line):
        def phases(self, model):
            return {name: model.get_submodule(name).parameters() for name in sets}

    with pytest.raises(UserError, match=cause):
        train("run", task=Unclear)


def test_what_is_frozen_stands_still_and_what_has_thawed_trains(train):
    seen = []

    def look(event):
        if event.kind in ("started", "stepped"):
            seen.append(copy.deepcopy(event.model.state_dict()))

    base = train("base", "train.steps=0", task=Thawing).path
    run = train("run", *PLAIN, "train.batch_size=43", "train.epochs=4", task=Thawing, base=base, callbacks=[look])
    moved = [
        [layer for layer in ("first", "second") if not torch.equal(old[f"{layer}.weight"], new[f"{layer}.weight"])]
        for old, new in itertools.pairwise(seen)
    ]
    assert moved == [["second"], ["first", "second"], ["first"], ["first", "second"]]
    torch.testing.assert_close(dict(run.model.state_dict()), dict(seen[-1]))


def test_augment_repeats_in_any_layout_and_leaves_validation_alone(train):
    settings = ["task.dropout=0", "train.steps=6", "optimizer.lr=1e-9"]
    run = train("run", *settings, task=Noisy)
    assert_same_curve(run, train("divided", *settings, "train.micro_batch_size=3", task=Noisy), 1e-5)
    plain = train("plain", *settings)
    assert lines(run, "val")[-1]["loss"] == pytest.approx(lines(plain, "val")[-1]["loss"], rel=1e-4)
    assert lines(run)[0]["error"] > 2 * lines(plain)[0]["error"]
    assert threading.current_thread() not in Noisy.threads


def test_after_step_clamps_and_its_teacher_is_saved(train):
    base = train("base", "train.steps=0", task=Taught)
    run = train("run", "train.steps=1", task=Taught, base=base.path)
    student = run.model["second"].weight
    assert student.abs().max() <= 0.1
    torch.testing.assert_close(run.model["teacher"].weight, (base.model["teacher"].weight + student) / 2)


class Compared(Line):
    """Its terms are the outputs of the model, of its reference, and of the model without the adapter."""

    bases = ("line",)

    def references(self):
        return {"start": self.build()}

    def loss(self, model, batch, step):
        own = self.answer(model, batch)
        with step.without_adapter():
            plain = self.answer(model, batch)
        assert not plain.requires_grad and not step.references["start"].training
        return {"own": own, "plain": plain, "reference": self.answer(step.references["start"], batch)}


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_reference_and_the_model_without_its_adapter_are_the_base_run(train, words, adapter):
    base = train("base", "train.steps=10", task=Line)
    settings = [*PLAIN, "train.batch_size=43", "train.steps=3", f"adapter={adapter}"]
    run = in_pieces(train, "run", *settings, task=Compared, base=base.path)
    batch = base.task.collate(list(base.dataset(words, "all")), None)
    expected = pytest.approx(base.task.answer(base.model, batch).mean().item(), rel=1e-5)
    first, *_, last = lines(run)
    assert first["own"] == expected and last["own"] != expected
    for figures in (first, last, run.evaluate(words, "all")):
        assert figures["plain"] == expected and figures["reference"] == expected
    assert not any("start" in name for name in weights(run))


def test_a_run_of_a_task_that_is_not_named_is_no_base(train):
    with pytest.raises(UserError, match=r'a run of "toy"\. Give one of "compared" or "line"'):
        train("run", task=Compared, base=train("base", "train.steps=0").path)


def test_a_reference_cannot_be_built_from_what_lies_beneath_a_run(train, tmp_path):
    class Beneath(Line):
        def references(self):
            return {"start": self.base.name and self.build()}

    (tmp_path / "model").mkdir()
    base = train("base", "train.steps=1", task=Beneath, base=tmp_path / "model")
    with pytest.raises(UserError, match=r"Call `self\.build\(\)`"):
        train("run", task=Beneath, base=base.path)


def test_a_reference_that_moves_is_refused(train):
    class Moving(Compared):
        def after_step(self, model, step):
            step.references["start"]["first"].weight.data.mul_(0.9)

    with pytest.raises(UserError, match="references are never saved"):
        train("run", task=Moving)


def test_a_step_knows_where_it_stands(train):
    seen = []

    class Looking(Line):
        def after_step(self, model, step):
            seen.append((step.number, step.epoch, step.total, step.device.type))

    train("run", "train.batch_size=21", "train.epochs=2", task=Looking)
    assert seen == [(1, 0, 4, "cpu"), (2, 0, 4, "cpu"), (3, 1, 4, "cpu"), (4, 1, 4, "cpu")]


def test_a_callback_logs_a_figure_and_stops_a_run_that_then_resumes(train):
    def watch(event):
        if event.kind == "stepped":
            event.log("bias", event.model.head.bias.item())
            if event.step == 3:
                event.stop()

    run = train("run", "train.steps=6", callbacks=[watch])
    assert (run.manifest()["status"], max(run.checkpoints())) == ("paused", 3)
    assert lines(run, "train")[-1]["bias"] == weights(run)["head.bias"].item()
    whole = train("whole", "train.steps=6")
    resumed = graftwork.resume(run.path, callbacks=[watch])
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_one_batch_can_be_overfitted(train):
    seen = set()

    class Counting(Line):
        def collate(self, items, dataset):
            seen.update(item.index for item in items if item.step)
            return super().collate(items, dataset)

    run = train("run", "train.max_examples=8", "train.epochs=5", task=Counting)
    assert (len(seen), len(lines(run, "train"))) == (8, 5)


class Halving(graftwork.Optimizer):
    def build(self, groups, model):
        optimizer = torch.optim.SGD(groups)
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        optimizer.register_step_post_hook(lambda *_: self.scheduler.step())
        return optimizer

    def checkpoint_state(self):
        return self.scheduler.state_dict()

    def restore_state(self, state):
        self.scheduler.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_an_optimizers_own_scheduler_sets_the_rate_that_is_used_and_logged(train):
    graftwork.register(Halving)
    run = in_pieces(train, "run", *PLAIN, "optimizer=halving", "train.steps=5")
    assert [line["lr"] for line in lines(run)] == [0.01, 0.01, 0.005, 0.005, 0.0025]
    with pytest.raises(UserError, match="two cannot set one learning rate"):
        train("both", "optimizer=halving", "schedule=linear")


def test_every_optimizer_of_torch_can_be_chosen(train):
    known = {name for name in torch.optim.__all__ if name[0].isupper()} - {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
    settings = [*PLAIN, "train.batch_size=43", "optimizer.weight_decay=0"]
    start = train("start", *settings, "train.steps=0", task=Line)
    batch = start.task.collate(list(start.dataset(start.manifest()["data"]["path"], "all")), None)
    for name in sorted(known):
        run = graftwork.resume(
            train(name, *settings, f"optimizer={name.lower()}", "train.steps=3", PAUSE, task=Line).path
        )
        model = copy.deepcopy(start.model)
        optimizer = getattr(torch.optim, name)(
            model.parameters(), 0.01, **{"weight_decay": 0} if name == "AdamW" else {}
        )
        for _ in range(3):
            optimizer.zero_grad()
            start.task.loss(model, batch, None).mean().backward()
            optimizer.step()
        torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-5, rtol=0, msg=name)


def test_onecycle_has_the_rates_of_torch(train):
    optimizer, expected = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12, cycle_momentum=False)
    for _ in range(12):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    run = train("run", "schedule=onecycle", "train.steps=12")
    assert [line["lr"] for line in lines(run, "train")] == pytest.approx(expected)


def test_onecycle_names_the_settings_that_it_does_not_use(train, capsys):
    train("run", "schedule=onecycle", "schedule.warmup=3", "train.steps=2")
    said = capsys.readouterr().err
    assert said.count("schedule.warmup=3.0 is not used") == 1
    assert "schedule.every" not in said


def test_plateau_has_the_rates_of_torch_across_pauses(train):
    settings = ["schedule=plateau", "schedule.patience=1", "schedule.gamma=0.5", "optimizer.lr=0.5"]
    run = in_pieces(train, "run", *settings, "train.steps=10", "train.evaluate_every=1")
    optimizer, expected = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0)
    for line in lines(run, "val"):
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(line["loss"])
    assert [line["lr"] for line in lines(run, "train")] == expected and expected[-1] < 0.5
    with pytest.raises(UserError, match="this run has none"):
        train("blind", "schedule=plateau", "train.evaluate_every=0")


def test_sparse_gradients_train_as_dense_ones(train):
    class Sparse(Toy):
        def build(self):
            model = super().build()
            model.spell.weight = nn.Parameter(model.embed.weight.detach().clone())
            model.embed.sparse = self.settings.note == "sparse"
            return model

    assert_same_curve(*(train(kind, f"task.note={kind}", task=Sparse) for kind in ("sparse", "dense")), 1e-5)


class Changing(Taught):
    """It thaws in `after_step`, writes to a frozen weight in `before_epoch`, and augments by a state of its own."""

    strength = 0.0

    def build(self):
        model = super().build()
        model["first"].requires_grad_(False)
        return model

    def augment(self, item, generator):
        return item | {"share": item["share"] + self.strength}

    def before_epoch(self, model, dataset, context):
        model["teacher"].bias.copy_(model["second"].bias)
        return {}

    def after_step(self, model, step):
        self.strength += 1 / step.total
        if step.number == 2:
            model["first"].requires_grad_(True)

    def checkpoint_state(self):
        return self.strength

    def restore_state(self, state):
        self.strength = state


def test_what_changes_between_steps_survives_a_pause(train, words):
    base, settings = train("base", "train.steps=1", task=Changing).path, ["train.batch_size=14", "train.epochs=2"]
    whole = train("whole", *settings, task=Changing, base=base)
    assert_same_run(in_pieces(train, "pieces", *settings, task=Changing, base=base), whole)
    assert {"first.weight", "teacher.bias"} <= weights(whole).keys() and "teacher.weight" not in weights(whole)
    assert graftwork.check(Changing, words)["steps"] == 6


def test_without_its_adapter_a_fresh_head_is_as_it_began(train):
    class Headed(Compared):
        def fresh(self, model):
            return {"second.weight": 0}

    settings = [*PLAIN, "train.batch_size=43", "train.steps=3", "adapter=lora", "adapter.targets=first"]
    first, *_, last = lines(train("run", *settings, task=Headed))
    assert last["plain"] == pytest.approx(first["own"], rel=1e-5) != last["own"]
