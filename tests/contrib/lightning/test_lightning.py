"""`fit` against Lightning's own Trainer, and against itself when it is stopped."""

import copy
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import wave
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks
from PIL import Image
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

import graftwork
from graftwork import UserError
from graftwork_lightning import fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def points(count=22, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:]).argmax(1))


def loaders():
    return DataLoader(points(), batch_size=4), DataLoader(points(10, seed=1), batch_size=4)


def shuffled_loaders():
    train = DataLoader(points(), 4, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(5))
    return train, loaders()[1]


def pad(examples):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in examples], batch_first=True)
    return {"tokens": tokens, "names": [str(row) for row in examples]}


def token_loaders():
    rows = [[1 + (row * column) % 7 for column in range(2 + row % 4)] for row in range(14)]
    sampler = WeightedRandomSampler(range(1, 15), 14, generator=torch.Generator().manual_seed(2))
    return DataLoader(rows, 3, sampler=sampler, collate_fn=pad), DataLoader(rows[:5], 2, collate_fn=pad)


class Plain(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = 20 * F.cross_entropy(self(batch[0]), batch[1])  # a gradient that clipping would shorten
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr / 20, momentum=0.9, weight_decay=0.1)


class Classifier(lightning.LightningModule):
    """BatchNorm, a frozen layer, one that is seldom used, metrics, and a schedule by steps."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.frozen, self.seldom, self.never = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3), nn.Linear(2, 2)
        self.net = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 3))
        self.fixed_norm = nn.BatchNorm1d(6).eval()
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_accuracy = self.train_accuracy.clone()
        self.losses, self.weight = [], 1.0

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        logits = self.net(self.fixed_norm(self.frozen(inputs)))
        if self.global_step % 3 == 1:
            logits = logits + self.seldom(inputs)
        self.train_accuracy(logits, labels)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return {"loss": self.weight * F.cross_entropy(logits, labels), "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.weight = float(torch.stack(self.losses).mean() + self.trainer.callback_metrics["train_accuracy"])
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        logits = self.net(self.fixed_norm(self.frozen(batch[0])))
        self.val_accuracy.update(logits, batch[1])
        self.log_dict({"val/loss": F.cross_entropy(logits, batch[1]), "val/accuracy": self.val_accuracy})

    def configure_optimizers(self):
        groups = [{"params": self.net.parameters()}, {"params": [*self.seldom.parameters(), self.never.weight]}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.2)
        cycle = lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Language(pytorch_lightning.LightningModule):
    """The older package, layers made in `setup`, tied weights, a mean over tokens, and schedules by epochs."""

    def setup(self, stage):
        torch.manual_seed(3)
        self.embed, self.head = nn.Embedding(8, 5), nn.Linear(5, 8)
        self.head.weight = self.embed.weight

    def loss(self, batch):
        tokens = batch["tokens"]
        return F.cross_entropy(self.head(self.embed(tokens[:, :-1])).transpose(1, 2), tokens[:, 1:], ignore_index=0)

    def training_step(self, batch):
        return self.loss(batch) * (1 + self.current_epoch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["names"]))

    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad.mul_(0.5)

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), 0.02)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)
        schedulers = [{"scheduler": plateau, "monitor": "val_loss"}, lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.7)]
        return [optimizer], schedulers


class Unfreezing(Plain):
    """Thaws a layer, warms up by hand, clips, skips batches, and keeps an average."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.average = copy.deepcopy(self.net[2]).requires_grad_(False)

    def on_train_start(self):
        self.net[2].bias.data.fill_(0.1)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.optimizers().add_param_group({"params": self.net[0].parameters(), "lr": 0.01})

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    def on_before_zero_grad(self, optimizer):
        self.average.weight.lerp_(self.net[2].weight.detach(), 0.3)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.5, "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, (self.trainer.global_step + 1) / 8)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[2].parameters(), 0.001, momentum=0.5)]


class Sequenced(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        parts = [
            lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (2 + step)),
            lr_scheduler.MultiStepLR(optimizer, [2]),
        ]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [5])
        return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step", "frequency": 2}}]


class LineSearching(Plain):
    """An optimizer that computes the loss several times in a step."""

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1]) + self.net[0].weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2, history_size=2)


STYLES = [
    (LineSearching, loaders),
    (Plain, loaders),
    (Classifier, shuffled_loaders),
    (Language, token_loaders),
    (Unfreezing, loaders),
    (Sequenced, loaders),
]


def made(cls, *arguments, seed=0, **keywords):
    torch.manual_seed(seed)
    return cls(*arguments, **keywords)


def by_lightning(module, data, **options):
    package = pytorch_lightning if isinstance(module, pytorch_lightning.LightningModule) else lightning
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = package.Trainer(accelerator="cpu", enable_model_summary=False, **quiet, **options)
    trainer.fit(module, *data)
    return trainer


def assert_same_bytes(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def lines(run, split):
    return [{**row, "seconds": 0} for row in run.metrics() if row["split"] == split]


def stop_at(step, how=signal.SIGTERM):
    def callback(event):
        if event.kind == "stepped" and event.step == step:
            if how == "crash":
                raise ZeroDivisionError
            if how == "pause":
                event.stop()
            else:
                os.kill(os.getpid(), how)

    return [callback]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(("cls", "data"), STYLES)
def test_weights_and_metrics_equal_the_trainers(cls, data, out):
    theirs, ours = made(cls), made(cls)
    trainer = by_lightning(theirs, data(), max_epochs=4)
    run = fit(ours, *data(), out=out, settings={"train.epochs": 4})

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)
    assert [layer.training for layer in ours.modules()] == [layer.training for layer in theirs.modules()]
    logged = lines(run, "train")[-1] | lines(run, "val")[-1]
    assert len(lines(run, "val")) == 4
    for name, value in trainer.callback_metrics.items():
        if name != "train_loss":  # logged as train_loss_step and train_loss_epoch
            assert logged[name] == pytest.approx(float(value), abs=1e-4), name


def test_a_length_in_steps_and_clipping_equal_the_trainers(out):
    class HeadOnly(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net[2].parameters(), 0.1)

    theirs, ours = made(HeadOnly), made(HeadOnly)
    by_lightning(theirs, loaders()[:1], max_steps=8, gradient_clip_val=0.3)
    fit(ours, loaders()[0], out=out, settings=["train.steps=8", "train.clip_norm=0.3"])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def test_hooks_come_in_the_trainers_order_and_see_its_counters(out):
    hooks = [name for name in dir(lightning.LightningModule) if name.startswith("on_") and "model" not in name]
    hooks = [name for name in hooks if name not in ("on_gpu", "on_save_checkpoint")]
    hooks += [
        "prepare_data",
        "setup",
        "configure_model",
        "configure_optimizers",
        "teardown",
        "transfer_batch_to_device",
    ]

    def recorded(train):
        calls = []

        def recording(name):
            def hook(self, *arguments, **keywords):
                state = self.global_step, self.current_epoch, self.training, self.trainer.sanity_checking
                calls.append((name, *state))
                return getattr(Plain, name)(self, *arguments, **keywords)

            return hook

        train(type("Recorded", (Plain,), {name: recording(name) for name in hooks})())
        return calls

    ours = recorded(lambda module: fit(module, *loaders(), out=out, settings={"train.epochs": 2}))
    assert ours == recorded(lambda module: by_lightning(module, loaders(), max_epochs=2))


def test_the_logged_learning_rate_is_the_one_used(out):
    run = fit(made(Sequenced), *loaders(), out=out, settings={"train.log_every": 1})
    assert [row["lr"] for row in lines(run, "train")] == pytest.approx([0.02 / n for n in (2, 2, 3, 3, 4, 4)])


class Augmented(Dataset):
    def __init__(self):
        self.points, self.strength = points(), 0.1

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + self.strength * (torch.randn(6) + random.random() + float(np.random.rand())), label


def random_loaders(workers=0):
    return DataLoader(Augmented(), 4, shuffle=True, num_workers=workers), loaders()[1]


@pytest.mark.parametrize(
    ("build", "data", "how"),
    [
        (lambda seed: made(Classifier, 0.3, seed=seed), random_loaders, signal.SIGTERM),
        (lambda seed: made(Classifier, 0.3, seed=seed), shuffled_loaders, "pause"),
        (lambda seed: made(Language, seed=seed), token_loaders, "pause"),
        (lambda seed: made(Unfreezing, seed=seed), random_loaders, signal.SIGINT),
        (lambda seed: made(Sequenced, seed=seed), random_loaders, "crash"),
    ],
)
def test_a_stopped_run_ends_as_if_never_stopped(build, data, how, tmp_path):
    settings = {"train.epochs": 4, "train.checkpoint_every": 7}
    whole = fit(never_stopped := build(0), *data(), out=tmp_path / "whole", settings=settings)
    for with_a_new_module in (True, False):
        module, given, out = build(0), data(), tmp_path / str(with_a_new_module)
        for step in (8, 14):
            if how == "pause":
                fit(module, *given, out=out, settings=settings, callbacks=stop_at(step, how))
            else:
                with pytest.raises(ZeroDivisionError if how == "crash" else graftwork.Interrupted):
                    fit(module, *given, out=out, settings=settings, callbacks=stop_at(step, how))
            if with_a_new_module:
                module, given = build(step), data()
        run = fit(module, *given, out=out, settings=settings)

        assert_same_bytes(module, never_stopped)
        ends = [list(each.checkpoints().values())[-1] / "model.safetensors" for each in (run, whole)]
        assert ends[0].read_bytes() == ends[1].read_bytes()
        assert lines(run, "val") == lines(whole, "val")
        assert lines(run, "train") == lines(whole, "train")


def test_each_epoch_has_every_example_in_a_new_order_and_with_new_noise(out):
    seen = []

    class Watching(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            seen.extend(batch[0])

    data = random_loaders()
    data[0].dataset.strength = 0.001
    fit(made(Watching), *data, out=out, settings={"train.epochs": 2})
    epochs = torch.stack(seen).view(2, 22, 6)
    first, second = torch.cdist(epochs, points().tensors[0]).argmin(-1)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(22)) != first.tolist() != second.tolist()
    assert (epochs[0, first.argsort()] != epochs[1, second.argsort()]).all()


def test_workers_change_nothing(tmp_path):
    modules = [made(Classifier, 0.3), made(Classifier, 0.3)]
    for workers, module in zip((0, 2), modules, strict=True):
        fit(module, *random_loaders(workers), out=tmp_path / str(workers), settings={"train.epochs": 2})
    assert_same_bytes(*modules)


def test_a_signal_to_the_workers_too_loses_no_step(out):
    def signal_all(event):
        if event.kind == "stepped" and event.step == 1:
            for worker in set(multiprocessing.active_children()) - others:
                os.kill(worker.pid, signal.SIGTERM)

    others = set(multiprocessing.active_children())
    with pytest.raises(graftwork.Interrupted):
        fit(made(Plain), random_loaders(1)[0], out=out, callbacks=[signal_all, *stop_at(5)])
    assert list(graftwork.RunFolder(out).checkpoints()) == [5]
    assert set(multiprocessing.active_children()) == others


def test_a_metric_collection_and_changed_hparams_continue(tmp_path, out):
    class Measuring(Plain):
        def __init__(self):
            super().__init__()
            kinds = (torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC)
            self.metrics = torchmetrics.MetricCollection(
                [k("multiclass", num_classes=3, average="macro") for k in kinds]
            )

        def training_step(self, batch, batch_idx):
            self.metrics.update(self(batch[0]).detach(), batch[1])
            self.log_dict(self.metrics, on_step=False, on_epoch=True)
            self.hparams.lr *= 0.9
            return super().training_step(batch, batch_idx) * self.hparams.lr

    whole = fit(made(Measuring), *loaders(), out=tmp_path / "whole")
    fit(made(Measuring), *loaders(), out=out, callbacks=stop_at(3, "pause"))
    assert lines(fit(made(Measuring), *loaders(), out=out), "train") == lines(whole, "train")
    assert "MulticlassRecall" in lines(whole, "train")[-1]


def test_the_modules_own_loaders_and_a_returned_validation_loss(out):
    class Whole(Plain):
        def validation_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

        def train_dataloader(self):
            return loaders()[0]

        def val_dataloader(self):
            return loaders()[1]

    run = fit(module := made(Whole), out=out)
    inputs, labels = points(10, seed=1).tensors
    assert run.best() == (6, pytest.approx(F.cross_entropy(module(inputs), labels).item()))


def test_a_finished_run_gives_its_weights_and_can_be_made_longer(tmp_path, out):
    fit(first := made(Plain), *loaders(), out=out, settings={"train.epochs": 2})
    fit(second := made(Plain, seed=1), *loaders(), out=out, settings={"train.epochs": 2})
    assert_same_bytes(second, first)
    fit(second, *loaders(), out=out, settings={"train.epochs": 3})
    fit(whole := made(Plain), *loaders(), out=tmp_path / "whole", settings={"train.epochs": 3})
    assert_same_bytes(second, whole)


def test_the_module_is_given_back_as_it_was_and_the_run_has_the_best_copy(out):
    module = made(Classifier, 0.3)
    before = [(type(layer), set(vars(layer))) for layer in module.modules()]
    state = torch.get_rng_state()
    settings = {"train.epochs": 3, "task.monitor": "val/loss", "task.mode": "max"}
    run = fit(module, *loaders(), out=out, settings=settings)
    assert torch.equal(torch.get_rng_state(), state)
    assert [(type(layer), set(vars(layer))) for layer in module.modules()] == before
    assert module._trainer is None
    assert not any(weight._post_accumulate_grad_hooks or weight.grad is not None for weight in module.parameters())

    last = copy.deepcopy(module)
    assert run.step == max(lines(run, "val"), key=lambda row: row["val/loss"])["step"] < 18
    assert not torch.equal(run.model.net[0].weight, module.net[0].weight)
    assert_same_bytes(module, last)


def test_an_adapter_trains_alone_is_merged_and_continues(tmp_path, out, capsys):
    settings = {"adapter": "lora", "adapter.rank": 2, "adapter.targets": ["net.0"], "train.epochs": 2}
    module, start = made(Plain), made(Plain)
    run = fit(module, *random_loaders(), out=tmp_path / "whole", settings=settings)
    assert "random weights" not in capsys.readouterr().err
    assert type(module.net[0]) is nn.Linear and all(weight.requires_grad for weight in module.parameters())
    assert torch.linalg.matrix_rank(module.net[0].weight - start.net[0].weight, atol=1e-5) == 2
    assert torch.equal(module.net[2].weight, start.net[2].weight)
    inputs = points().tensors[0]
    torch.testing.assert_close(graftwork.load(run.path, checkpoint="last").model(inputs), module(inputs))

    for again in (start, made(Plain, seed=1)):
        folder = tmp_path / str(id(again))
        with pytest.raises(graftwork.Interrupted):
            stopped = start if again is start else made(Plain)
            fit(stopped, *random_loaders(), out=folder, settings=settings, callbacks=stop_at(4))
        fit(again, *random_loaders(), out=folder, settings=settings)
        assert_same_bytes(again, module)


class Drawing(Plain):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("lr", 7.0)
        if self.global_step == 2:
            self.logger.experiment.add_text("../note", "<b>text</b>", self.global_step)

    def on_validation_end(self):
        if isinstance(self.logger, lightning.pytorch.loggers.TensorBoardLogger):
            picture = torch.arange(24).view(2, 4, 3).byte()
            self.logger.experiment.add_image("original/0", picture, self.current_epoch, dataformats="HWC")
            self.logger.experiment.add_images("many", torch.ones(9, 1, 2, 3))
            self.logger.experiment.add_audio("said", torch.full((1, 50), 0.5), sample_rate=8000)


def test_pictures_audio_and_metrics_reach_the_run_and_its_report(out, cli, tmp_path):
    run = fit(made(Drawing), *loaders(), out=out)
    folder = out / "media" / "step-00000006"
    assert np.array_equal(Image.open(folder / "original-0.png"), np.arange(24).reshape(2, 4, 3))
    assert Image.open(folder / "many.png").size == (24, 4)
    with wave.open(str(folder / "said.wav")) as sound:
        assert (sound.getframerate(), np.frombuffer(sound.readframes(99), np.int16).tolist()) == (8000, [16383] * 50)
    assert (out / "media" / "step-00000002" / "note.txt").read_text() == "<b>text</b>"
    assert lines(run, "train")[-1]["module/lr"] == 7
    assert cli("report", out, "--out", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert "val_loss" in page and "data:image/png" in page


def test_checkpoint_hooks_and_should_stop(out):
    class Keeping(Plain):
        loaded = None

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = self.global_step == 4

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = {"at": (checkpoint["global_step"], np.arange(2))}

        def on_load_checkpoint(self, checkpoint):
            Keeping.loaded = checkpoint["mine"]["at"]

    assert list(fit(made(Keeping), *loaders(), out=out).checkpoints()) == [4]
    fit(made(Keeping), *loaders(), out=out)
    assert Keeping.loaded[0] == 4 and Keeping.loaded[1].tolist() == [0, 1]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points())


def variant(**members):
    return lambda: {"module": type("Variant", (Plain,), members)()}


manual = variant(automatic_optimization=False)


class Hoarding(lightning.Callback):
    def state_dict(self):
        return {"folder": Path()}


def adam(module):
    return torch.optim.Adam(module.parameters())


def late(self):
    if self.current_epoch == 50:
        self.trainer.test(self)


def assigning(self):
    self.trainer.max_epochs = 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: manual() | {"settings": {"train.clip_norm": 1}}, "train.clip_norm: Variant uses manual"),
        (lambda: manual() | {"settings": {"task.accumulate_grad_batches": 2}}, "Accumulate in training_step"),
        (variant(validation_epoch_end=lambda self, outputs: None), "validation_epoch_end"),
        (variant(training_step=lambda self, dataloader_iter: None), "dataloader_iter"),
        (variant(on_train_batch_start=lambda self, batch, batch_idx: -1), "returning -1"),
        (variant(on_train_epoch_end=lambda self: self.late(), late=late), "self.trainer.test cannot run"),
        (variant(on_train_end=lambda self: self.logger.experiment.add_graph(self)), "experiment.add_graph"),
        (variant(on_train_start=assigning), "setting self.trainer.max_epochs"),
        (variant(on_train_end=lambda self: self.trainer.global_steps), "no attribute global_steps"),
        (variant(on_validation_end=lambda self: getattr(self, "logger").watch), "self.logger.watch"),  # noqa: B009
        (variant(on_fit_start=lambda self: self.log("early", 1.0)), "Variant.on_fit_start: You can't"),
        (variant(on_fit_start=lambda self: setattr(self, "extra", nn.Linear(1, 1))), "Variant.extra"),
        (variant(on_save_checkpoint=lambda self, stored: stored.update(path=Path())), "on_save_checkpoint"),
        (variant(configure_optimizers=lambda self: [adam(self), adam(self)]), "2 optimizers"),
        (variant(configure_optimizers=lambda self: None), "no optimizer"),
        (variant(configure_optimizers=lambda self: adam(nn.Linear(1, 1))), "not a parameter of the module"),
        (variant(configure_optimizers=lambda self: {"optimizer": adam(self), "scheduler": 1}), '"lr_scheduler"'),
        (variant(training_step=lambda self, batch: self(batch[0])), "Variant.training_step: it must return"),
        (variant(setup=lambda self, stage: self.net.append(nn.Embedding(2, 2, sparse=True))), "net.3: sparse"),
        (lambda: {"module": nn.Linear(1, 1)}, "LightningModule"),
        (lambda: {"train_loader": DataLoader(Stream())}, "IterableDataset"),
        (lambda: {"train_loader": DataLoader(points(), 64, drop_last=True)}, "no batch"),
        (lambda: {"val_loader": list(loaders())}, "val_loader"),
        (lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        (lambda: {"callbacks": [pytorch_lightning.callbacks.Timer()]}, "Create callbacks from lightning.pytorch"),
        (lambda: {"callbacks": [callbacks.Timer]}, "the class Timer"),
        (lambda: {"callbacks": [callbacks.ModelCheckpoint(monitor="val_los")]}, 'callbacks.*Did you mean "val_loss"'),
        (lambda: {"callbacks": [callbacks.EarlyStopping("val_los")]}, 'EarlyStopping.*Did you mean "val_loss"'),
        (lambda: {"callbacks": [Hoarding()]}, "Hoarding.state_dict: it stores a .*Path"),
        (lambda: {"datamodule": lightning.LightningDataModule()}, "together with a loader"),
        (lambda: {"train_loader": None}, "train_loader: there is none"),
        (lambda: {"settings": {"optimizer.lr": 0.1}}, "optimizer.lr"),
        (lambda: {"settings": {"optimizer": "adamw"}}, "optimizer"),
        (lambda: {"settings": {"schedule": "cosine"}}, "schedule"),
        (lambda: {"settings": {"train.batch_size": 8}}, "train.batch_size"),
        (lambda: {"settings": {"train.processes": 2}}, "train.processes"),
        (lambda: {"settings": {"task.monitor": "val_los"}}, 'Did you mean "val_loss"'),
        (lambda: {"settings": {"train.patience": 2}, "val_loader": None}, "train.patience"),
        (lambda: {"settings": {"adapter": "lora"}, "module": Unfreezing()}, "lacks the adapter's"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_step_1(change, named, out):
    arguments = dict(zip(("module", "train_loader", "val_loader"), (Plain(), *loaders()), strict=True)) | change()
    before = copy.deepcopy(arguments["module"].state_dict())
    with pytest.raises(UserError, match=named):
        fit(**arguments, out=out)
    assert not out.exists()
    assert all(torch.equal(arguments["module"].state_dict()[name], value) for name, value in before.items())


def test_hooks_that_fitting_never_calls_may_use_anything(out):
    fit(variant(on_test_end=late)()["module"], *loaders(), out=out)


def test_continuing_with_anything_changed_is_refused(out):
    def other_layer():
        module = Plain()
        module.net[1] = nn.ReLU()
        return {"module": module}

    fit(made(Plain), *loaders(), out=out, callbacks=stop_at(2, "pause"))
    manifest = (out / "run.json").read_text()
    for change, named in [
        ({"module": Plain(lr=0.1)}, "hparams.lr was 0.05 and is 0.1"),
        (other_layer(), "self.net.1 was Tanh"),
        (variant(training_step=Classifier.training_step)(), "the code of training_step"),
        (variant(configure_optimizers=adam)(), "the optimizer was SGD"),
        ({"train_loader": DataLoader(points(seed=4), 4)}, "the data of train_loader"),
        ({"train_loader": DataLoader(points(), 4, shuffle=True)}, "train_loader.sampler"),
        ({"train_loader": DataLoader(points(), 5)}, "train_loader.batch_size"),
        ({"val_loader": None}, "val_loader"),
        ({"settings": {"train.seed": 1}}, "train.seed"),
        ({"settings": {"adapter": "lora"}}, "adapter"),
    ]:
        arguments = dict(zip(("module", "train_loader", "val_loader"), (Plain(), *loaders()), strict=True)) | change
        with pytest.raises(UserError, match=named):
            fit(**arguments, out=out)
    assert json.loads((out / "run.json").read_text()) == json.loads(manifest)


def test_a_dataset_that_draws_by_itself_is_warned_about(out, capsys):
    class OwnGenerator(Augmented):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            inputs, label = self.points[index]
            return inputs + self.generator.random(), label

    fit(made(Plain), DataLoader(OwnGenerator(), 4), out=out)
    assert capsys.readouterr().err.count("will not continue exactly") == 1


def test_the_entry_point_imports_no_torch():
    code = "import sys, graftwork_lightning; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
