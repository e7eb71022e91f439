"""Whole Lightning projects: a DataModule, callbacks, accumulation, manual optimization, testing and the .ckpt."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import graftwork
from graftwork import UserError
from graftwork_lightning import fit, test

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def drawn(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def by_lightning(module, *data, datamodule=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)
    trainer.fit(module, *data, datamodule=datamodule)
    return trainer


def assert_same_weights(module, other, tolerance=0):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def lines(run):
    return [{**row, "seconds": 0} for row in run.metrics()]


def pause_at(step):
    return lambda event: event.stop() if (event.kind, event.step) == ("stepped", step) else None


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


# Manual optimization


class Gan(lightning.LightningModule):
    """The generator accumulates over two batches by hand, so gradients outlive a step."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        real, noise = batch
        for_generator, for_critic = self.optimizers()
        with self.toggled_optimizer(for_generator):
            generator_loss = F.softplus(-self.critic(self.generator(noise))).mean()
            self.manual_backward(generator_loss)
            if batch_idx % 2:
                for_generator.step()
                for_generator.zero_grad()

        fake = self.generator(noise).detach()
        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake)).mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss * (1 + self.global_step / 10))
        self.clip_gradients(for_critic, 0.2, "norm")
        for_critic.step()
        self.log_dict({"generator_loss": generator_loss, "critic_loss": critic_loss}, on_epoch=True)

    def on_train_epoch_end(self):
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.generator(batch[1]), batch[0]))

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]


def gan_loaders():
    rows = TensorDataset(drawn(20, 2, seed=0) + 2, drawn(20, 3, seed=1))
    return DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(2)), DataLoader(rows, 10)


def test_a_gan_equals_the_trainers_and_resumes_exactly_in_mid_epoch(tmp_path, out):
    settings = {"train.epochs": 3}
    trainer = by_lightning(theirs := Gan(), *gan_loaders(), max_epochs=3)
    whole = fit(ours := Gan(), *gan_loaders(), out=tmp_path / "whole", settings=settings)
    assert_same_weights(ours, theirs, 1e-5)
    logged = lines(whole)[-2]
    for name in ("generator_loss_epoch", "critic_loss_step"):
        assert logged[name] == pytest.approx(float(trainer.callback_metrics[name]), abs=1e-5)

    fit(Gan(), *gan_loaders(), out=out, settings=settings, callbacks=[pause_at(8)])  # the generator has a gradient
    run = fit(resumed := Gan(seed=1), *gan_loaders(), out=out, settings=settings)
    assert_same_weights(resumed, ours)
    assert lines(run) == lines(whole)


# A DataModule, accumulation and callbacks


class Points(lightning.LightningDataModule):
    """Seven training batches, so that the last step of an epoch accumulates fewer than the others."""

    def __init__(self):
        super().__init__()
        self.seen = [0]

    def setup(self, stage):
        self.splits = {}
        for seed, (name, count) in enumerate({"train": 26, "val": 10, "test": 9}.items()):
            inputs = drawn(count, 6, seed=seed)
            self.splits[name] = TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:]).argmax(1))

    def train_dataloader(self):
        return DataLoader(self.splits["train"], 4, shuffle=True, generator=torch.Generator().manual_seed(5))

    def val_dataloader(self):
        return DataLoader(self.splits["val"], 4)

    def test_dataloader(self):
        return DataLoader(self.splits["test"], 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if not self.trainer.training:
            return batch
        self.seen[0] += 1
        return batch[0] * (1 + 1 / self.seen[0]), batch[1]

    def state_dict(self):
        return {"seen": self.seen[0]}

    def load_state_dict(self, state):
        self.seen = [state["seen"]]


class Classifier(lightning.LightningModule):
    def __init__(self, width=8, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(6, width), nn.Tanh())
        self.head = nn.Linear(width, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("val_acc", self.accuracy)
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), on_step=True, on_epoch=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW((weight for weight in self.parameters() if weight.requires_grad), self.hparams.lr)
        schedule = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Lookahead(lightning.Callback):
    """Has state that changes the weights, and that `on_train_start` resets."""

    slow = None

    def on_train_start(self, trainer, module):
        self.slow = module.head.weight.detach().clone()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.slow.lerp_(module.head.weight.detach(), 0.5)
        module.head.weight.data.lerp_(self.slow, 0.3)
        self.log("slow_norm", self.slow.norm())

    def state_dict(self):
        return {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state["slow"]


class Shrinking(lightning.Callback):
    """Has state too, but no `state_dict`."""

    def __init__(self):
        self.validations = 0

    def on_validation_end(self, trainer, module):
        self.validations += 1

    def on_train_epoch_end(self, trainer, module):
        module.head.bias.data.div_(self.validations)


def project_callbacks(folder):
    return [
        ModelCheckpoint(folder, monitor="val_loss"),
        EarlyStopping("val_acc", mode="max", patience=2, min_delta=0.15),
        LearningRateMonitor("step"),
        Lookahead(),
        Shrinking(),
    ]


PROJECT = {"train.epochs": 12, "task.accumulate_grad_batches": 3, "train.clip_norm": 0.1}


def fit_project(module, out, *more_callbacks, **settings):
    callbacks = [*project_callbacks(out.parent / "unused"), *more_callbacks]
    return fit(module, datamodule=Points(), out=out, settings=PROJECT | settings, callbacks=callbacks)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    module = Classifier()
    return module, fit_project(module, tmp_path_factory.mktemp("project") / "run")


def test_a_classifier_with_a_datamodule_accumulation_and_callbacks_equals_the_trainers(project, tmp_path):
    ours, run = project
    callbacks, logger = project_callbacks(tmp_path), lightning.pytorch.loggers.CSVLogger(tmp_path)
    options = {"max_epochs": 12, "accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "log_every_n_steps": 3}
    options |= {"callbacks": callbacks, "logger": logger, "enable_checkpointing": True}
    trainer = by_lightning(theirs := Classifier(), datamodule=Points(), **options)
    assert_same_weights(ours, theirs, 1e-5)
    assert max(run.checkpoints()) == trainer.global_step < 36
    assert run.manifest()["status"] == "finished"

    logged = lines(run)[-1] | lines(run)[-2]
    for name in ("train_loss_epoch", "val_acc", "val_loss", "norm", "slow_norm", "lr-AdamW"):
        assert logged[name] == pytest.approx(float(trainer.callback_metrics[name]), abs=1e-5), name
    assert logged["grad_norm"] == pytest.approx(logged["norm"]) and logged["norm"] > 0.11  # before clipping to 0.1
    assert run.best()[1] == pytest.approx(float(callbacks[0].best_model_score), abs=1e-5)
    assert_same_weights(run.model, Classifier.load_from_checkpoint(callbacks[0].best_model_path), 1e-5)
    assert not list(run.path.parent.rglob("*.ckpt"))


def test_the_classifier_resumes_exactly_in_mid_epoch_and_stays_stopped(project, out):
    never_stopped, whole = project
    last = max(whole.checkpoints())
    for step in (2, last - 2):  # by the second, EarlyStopping is already waiting
        assert fit_project(Classifier(), out, pause_at(step)).manifest()["status"] == "paused"
    for _ in range(2):
        run = fit_project(resumed := Classifier(), out)
        assert_same_weights(resumed, never_stopped)
        assert lines(run) == lines(whole)
    assert max(fit_project(Classifier(), out, **{"train.epochs": 13}).checkpoints()) > last


def test_model_checkpoint_sets_how_many_checkpoints_are_kept_and_how_often(out, capsys):
    saver = ModelCheckpoint(monitor="step", mode="max", save_top_k=3, every_n_train_steps=2)
    run = fit(Classifier(), Points(), out=out, callbacks=saver)
    assert list(run.checkpoints()) == [4, 6, 7]
    assert 'run.export("ckpt", PATH)' in capsys.readouterr().err


def test_lightnings_finetuning_callback_resumes_and_may_come_from_the_module(tmp_path, out):
    class Finetuned(Classifier):
        def configure_callbacks(self):
            return BackboneFinetuning(unfreeze_backbone_at_epoch=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), 0.05)

    by_lightning(theirs := Finetuned(), datamodule=Points(), max_epochs=3)
    fit(Finetuned(), Points(), out=out, settings={"train.epochs": 3}, callbacks=[pause_at(9)])
    fit(ours := Finetuned(), Points(), out=out, settings={"train.epochs": 3})
    assert_same_weights(ours, theirs, 1e-5)


@pytest.mark.parametrize("is_manual", [False, True])
def test_hooks_of_callbacks_module_and_datamodule_come_in_the_trainers_order(is_manual, out):
    def recorded(train):
        calls = []

        def recording(base, names):
            def wrap(name):
                def hook(self, *arguments, **keywords):
                    trainer = module.trainer
                    counters = trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop.total_batch_idx
                    calls.append((base.__name__, name, *counters, module.training, trainer.sanity_checking))
                    return getattr(base, name)(self, *arguments, **keywords)

                return hook

            hooks = [name for name in dir(base) if name.startswith("on_") and "checkpoint" not in name]
            hooks = [name for name in [*hooks, "setup", "teardown", *names] if name != "on_gpu"]
            return type("Recorded", (base,), {name: wrap(name) for name in hooks})()

        own = ["prepare_data", "configure_optimizers", "backward", "optimizer_zero_grad", "lr_scheduler_step"]
        module = recording(Gan if is_manual else Classifier, own)
        data = gan_loaders() if is_manual else [recording(Points, ["prepare_data"])]
        train(module, *data, callbacks=[recording(lightning.Callback, [])])
        return calls

    batches = 1 if is_manual else 3
    settings = {"train.epochs": 2, "task.accumulate_grad_batches": batches}
    ours = recorded(lambda *given, **options: fit(*given, out=out, settings=settings, **options))
    theirs = recorded(
        lambda *given, **options: by_lightning(*given, max_epochs=2, accumulate_grad_batches=batches, **options)
    )
    assert ours == theirs


# Precision, and steps that are not finite


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision, tmp_path):
    class Descending(Classifier):
        def training_step(self, batch, batch_idx):
            dtypes.add(self(batch[0]).dtype)
            return super().training_step(batch, batch_idx) / 8  # the first loss scale must not overflow

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    dtypes = set()
    fit(ours := Descending(), Points(), out=tmp_path, settings={"train.precision": precision})
    assert dtypes == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
    by_lightning(theirs := Descending(), datamodule=Points(), max_epochs=1)
    assert_same_weights(ours, theirs, 5e-3)


def test_an_update_that_is_not_finite_is_skipped_and_lowers_the_loss_scale(out):
    class Overflowing(Classifier):
        def training_step(self, batch, batch_idx):
            return 1e6 * super().training_step(batch, batch_idx)

        def on_before_backward(self, loss):
            scales.append(float(self.trainer.precision_plugin.loss_scale))

    scales = []
    run = fit(module := Overflowing(), Points(), out=out, settings={"train.precision": "fp16", "train.steps": 3})
    assert scales == [65536, 32768, 16384] and lines(run)[0]["skipped"] == 3
    assert_same_weights(module, Classifier())


# Testing and exporting


def test_the_test_loop_measures_the_best_checkpoint_or_the_module(project):
    module, run = project
    (data := Points()).setup("test")
    inputs, labels = data.splits["test"].tensors
    state = torch.get_rng_state()
    assert test(module, data.test_dataloader()) == [
        {"test_loss": pytest.approx(F.cross_entropy(module(inputs), labels).item())}
    ]
    assert torch.equal(torch.get_rng_state(), state) and module._trainer is None
    earlier = graftwork.load(run.path, checkpoint=min(run.checkpoints()))
    assert earlier.step < max(run.checkpoints())
    assert test(earlier, datamodule=Points()) == [
        {"test_loss": pytest.approx(F.cross_entropy(earlier.model(inputs), labels).item())}
    ]


def test_a_ckpt_opens_with_load_from_checkpoint_and_has_the_adapter_merged(tmp_path, out):
    settings = {"adapter": "lora", "adapter.rank": 2, "adapter.targets": ["backbone.0"]}
    run = fit(module := Classifier(width=5), Points(), out=out, settings=settings)
    assert run.step == 7
    assert run.export("ckpt", tmp_path / "model.ckpt") == 0
    assert_same_weights(Classifier.load_from_checkpoint(tmp_path / "model.ckpt"), module, 1e-7)
    with pytest.raises(UserError, match="a run may not hold"):
        run.export("ckpt", out / "model.ckpt")
    assert not list(out.rglob("*.ckpt*"))


def test_a_ckpt_is_checked_even_if_the_constructor_needs_more_arguments(tmp_path, out, capsys):
    class Wrapping(Classifier):
        def __init__(self, activation):
            lightning.LightningModule.__init__(self)
            self.backbone, self.head = nn.Sequential(nn.Linear(6, 4), activation), nn.Linear(4, 3)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_save_checkpoint(self, checkpoint):
            if spoils:
                checkpoint["state_dict"]["head.bias"] = torch.ones(3)

    spoils = False
    (data := Points()).setup("fit")
    run = fit(module := Wrapping(nn.ReLU()), data.train_dataloader(), out=out)
    run.export("ckpt", tmp_path / "model.ckpt")
    assert "Wrapping cannot be built from the file alone" in capsys.readouterr().err
    assert_same_weights(Wrapping.load_from_checkpoint(tmp_path / "model.ckpt", activation=nn.ReLU()), module)
    spoils = True
    with pytest.raises(UserError, match="the reloaded export differs"):
        run.export("ckpt", tmp_path / "spoilt.ckpt")


def test_save_checkpoint_writes_only_outside_the_run(tmp_path, out):
    class Saving(lightning.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "mine.ckpt")
            trainer.save_checkpoint(out / "mine.ckpt")

    with pytest.raises(UserError, match="a run may not hold"):
        fit(module := Classifier(), Points(), out=out, callbacks=[Saving()])
    assert_same_weights(Classifier.load_from_checkpoint(tmp_path / "mine.ckpt"), module)
