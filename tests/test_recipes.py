"""The plugin files of docs/recipes, and the task that docs/language-models.md shows."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from runs import assert_same_curve, assert_same_run, lines, weights
from tiny_chat import write_chat_base
from torch.optim.optimizer import register_optimizer_step_post_hook

import graftwork
from graftwork import UserError
from graftwork.testing import check_task

DOCS = Path(__file__).parents[1] / "docs"
EVERY_STEP = {"train.log_every": 1, "train.holdout": 0, "train.precision": "fp32"}


def recipe(name):
    return graftwork.component("task", graftwork.register(DOCS / "recipes" / f"{name}.py"))


def stopped_and_resumed(task, data, out, settings, steps):
    """Stopped after each of the first `steps` steps."""
    pause = {"train.minutes": 1e-9}
    graftwork.train(task, data, out=out, settings=settings | pause)
    for _ in range(steps - 1):
        graftwork.resume(out, settings=pause)
    return graftwork.resume(out)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_base(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("name", ["gan", "images"])
def test_the_kit_passes_each_recipe(name):
    recipe(name)
    check_task(name)


def test_the_documented_task_on_plain_text_has_transformers_loss(base, tmp_path):
    page = (DOCS / "language-models.md").read_text("utf-8")
    (tmp_path / "prose.py").write_text(re.search(r'title="prose.py"\n(.*?)```', page, re.DOTALL)[1])
    (tmp_path / "lines.txt").write_text("to be or not\n")
    settings = EVERY_STEP | {"train.steps": 40, "optimizer.lr": 0.03}
    task = graftwork.register(tmp_path / "prose.py")
    run = graftwork.train(task, tmp_path / "lines.txt", base=base, out=tmp_path / "run", settings=settings)
    ids = transformers.AutoTokenizer.from_pretrained(base)("to be or not</s>", return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(base)(ids, labels=ids).loss
    assert lines(run, "train")[0]["loss"] == pytest.approx(expected.item(), 1e-6)
    assert run.predict("to b")[0].values == {"text": "e or not", "stopped": True}


# GAN

GAN = EVERY_STEP | {
    "train.steps": 6,
    "train.batch_size": 9,
    "task.width": 16,
    "task.penalty": 2,
    "schedule": "constant",
}


@pytest.fixture(scope="module")
def circle(tmp_path_factory):
    return recipe("gan").sample(tmp_path_factory.mktemp("circle")).data


@pytest.fixture(scope="module")
def gan(circle, tmp_path_factory):
    return graftwork.train("gan", circle, out=tmp_path_factory.mktemp("gan") / "run", settings=GAN)


def test_the_gan_is_an_alternating_loop_whose_phases_move_their_own_weights(circle, tmp_path, monkeypatch):
    drawn, states, live, loss = [], [], [], recipe("gan").loss

    def recording(task, model, batch, step):
        live.append(model)
        drawn.append((batch["point"], step.generators()))
        return loss(task, model, batch, step)

    def keep_state(*_):
        states.append({name: tensor.clone() for name, tensor in live[0].state_dict().items()})

    model = graftwork.train("gan", circle, out=tmp_path / "start", settings=GAN | {"train.steps": 0}).model
    states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    monkeypatch.setattr(recipe("gan"), "loss", recording)
    with register_optimizer_step_post_hook(keep_state):
        run = graftwork.train("gan", circle, out=tmp_path / "run", settings=GAN)
    assert len(states) == 1 + 2 * 6
    for before, after, phase in zip(states, states[1:], ["critic", "generator"] * 6, strict=False):
        assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {phase}

    critic, generator = model.requires_grad_().critic, model.generator
    for_critic = torch.optim.Adam(critic.parameters(), 1e-2, (0.0, 0.9))
    for_generator = torch.optim.Adam(generator.parameters(), 1e-3, (0.0, 0.9))
    for (real, streams), (_, later_streams) in zip(drawn[::2], drawn[1::2], strict=True):
        fake = generator(torch.stack([torch.randn(8, generator=stream) for stream in streams])).detach()
        between = fake.lerp(real, torch.stack([torch.rand(1, generator=stream) for stream in streams])).requires_grad_()
        slopes = torch.autograd.grad(critic(between).sum(), between, create_graph=True)[0]
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 2 * ((slopes.norm(dim=1) - 1) ** 2).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        fake = generator(torch.stack([torch.randn(8, generator=stream) for stream in later_streams]))
        (-critic(fake).mean()).backward()
        for_generator.step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-6, rtol=0)


def test_the_gan_resumes_exactly(gan, circle, tmp_path):
    assert_same_run(gan, stopped_and_resumed("gan", circle, tmp_path / "run", GAN, 3))


def test_the_gan_agrees_on_two_processes(gan, circle, tmp_path):
    layout = {"train.processes": 2, "train.micro_batch_size": 2}
    two = graftwork.train("gan", circle, out=tmp_path / "run", settings=GAN | layout)
    assert_same_curve(gan, two, 1e-4)
    torch.testing.assert_close(weights(two), weights(gan), atol=1e-6, rtol=0)


# Images

IMAGES = EVERY_STEP | {"train.epochs": 4, "train.batch_size": 150, "task.size": 16}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return recipe("images").sample(tmp_path_factory.mktemp("shapes")).data


def test_frozen_stages_stand_still_thawed_ones_train_and_resume_is_exact(shapes, tmp_path):
    def keep_state(event):
        if event.kind == "stepped":
            states.append({name: tensor.clone() for name, tensor in event.model.state_dict().items()})

    start = graftwork.train("images", shapes, out=tmp_path / "start", settings=IMAGES | {"train.epochs": 0})
    states = [start.model.state_dict()]
    whole = graftwork.train("images", shapes, out=tmp_path / "whole", settings=IMAGES, callbacks=[keep_state])
    assert len(states) == 1 + 4 * 2
    for step, (before, after) in enumerate(itertools.pairwise(states)):
        thawed = ("head", "stages.2", "stages.1", "stages.0")[: 1 + step // 2]
        moved = [name for name in before if not torch.equal(before[name], after[name])]
        assert moved == [name for name in before if name.startswith(thawed)]
    assert_same_run(whole, stopped_and_resumed("images", shapes, tmp_path / "stopped", IMAGES, 5))


def test_augmentation_changes_training_and_not_evaluation(shapes, tmp_path):
    settings, plain = IMAGES | {"train.epochs": 0}, {"task.shift": 0, "task.flip": False}
    runs = [graftwork.train("images", shapes, out=tmp_path / str(len(s)), settings=settings | s) for s in ({}, plain)]
    figures = [run.evaluate(shapes)["loss"] for run in runs]
    first = [lines(graftwork.resume(run.path, settings={"train.epochs": 1}), "train")[0]["loss"] for run in runs]
    assert figures[0] == figures[1] and first[0] != first[1]


def test_images_are_read_as_they_look_or_named(tmp_path):
    task = recipe("images")(recipe("images").Settings(size=8), None, None)
    upright = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    Image.new("RGBA", (9, 20)).save(tmp_path / "clear.png")
    assert np.array_equal(task.pixels(tmp_path / "turned.png"), upright.transpose(2, 0, 1))
    assert (task.pixels(tmp_path / "clear.png") == 255).all()

    (tmp_path / "cat").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "cat/grey.png")
    Image.new("I;16", (8, 8)).save(tmp_path / "cat/deep.png")
    (tmp_path / "cat/notes.txt").write_text("no image")
    (tmp_path / "cat/.DS_Store").write_text("no image")
    with pytest.raises(UserError) as refusal:
        graftwork.check("images", tmp_path)
    named = {Path(problem.place).name for problem in refusal.value.problems}
    assert named == {"turned.png", "clear.png", "deep.png", "notes.txt"}
