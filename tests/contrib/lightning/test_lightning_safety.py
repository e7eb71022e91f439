"""`fit` leaks no secret, deletes no file of another's, and has no default that quietly gives a wrong model."""

import copy
import json
import logging
import runpy
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

from graftwork import UserError
from graftwork_lightning import fingerprints, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

INPUTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long().tolist()
SMOOTHING = 0.0


def criterion(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


class Rows(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return INPUTS[index % len(INPUTS)], self.labels[index]


def loader(labels=LABELS):
    return DataLoader(Rows(labels), len(labels) // 2)


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.last = nn.Linear(4, 2)

    def loss(self, batch):
        return criterion(self.last(self.backbone(batch[0])), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seeded(cls, *arguments, seed=0):
    torch.manual_seed(seed)
    return cls(*arguments)


def pause_at(step):
    return [lambda event: event.stop() if (event.kind, event.step) == ("stepped", step) else None]


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def warned():
    """Takes the warnings so far, as one text."""
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = records.append

    def take():
        text = "\n".join(record.getMessage() for record in records)
        records.clear()
        return text

    logging.getLogger("graftwork").addHandler(handler)
    yield take
    logging.getLogger("graftwork").removeHandler(handler)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fit(seeded(Tuned), loader(), out=tmp_path_factory.mktemp("finished")).path


# Secrets and other people's files


class Secretive(Tuned):
    def __init__(self, api_key, hub_token="SECRET-hub", pin=987654321):
        super().__init__()
        self.save_hyperparameters(ignore=["api_key", "pin"])
        self.api_key, self.pin, self.phase = api_key, pin, "early"
        self.service = {"url": f"https://me:{api_key}@host", "calls": 0}

    def on_fit_start(self):
        self.login = f"{self.api_key[:7]}-fetched"
        self.logger.log_hyperparams(self.hparams)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.service["calls"] += 1
        self.headers = [f"Bearer {self.api_key}"]
        self.session_token = f"SECRET-renewed-{self.global_step}"
        if self.global_step == 1:
            self.phase = "late"


def test_no_secret_reaches_the_run_the_report_or_the_console(out, cli, tmp_path, capsys):
    fit(seeded(Secretive, "SECRET-one"), loader(), out=out, callbacks=pause_at(1))
    fit(module := seeded(Secretive, "SECRET-two", "SECRET-hub", 123456789), loader(), out=out)
    assert (module.api_key, module.phase) == ("SECRET-two", "late")
    assert module.service == {"url": "https://me:SECRET-two@host", "calls": 2}
    with pytest.raises(UserError, match=r"hparams\.hub_token has changed") as refusal:
        fit(seeded(Secretive, "SECRET-one", "SECRET-other"), loader(), out=out)
    said = "".join(capsys.readouterr()) + str(refusal.value)
    assert "self.api_key has changed" in said
    assert cli("report", out, "--out", tmp_path / "report.html").code == 0
    for secret in ("SECRET", "987654321", "123456789"):
        assert secret not in said
        assert secret.encode() not in stored_bytes(tmp_path)


@pytest.mark.parametrize("hook", ["on_train_start", "training_step"])
def test_a_failure_in_the_first_step_deletes_only_the_runs_own_files(hook, out):
    def fail(self, *arguments):
        (out / "other-job").mkdir()
        (out / "other-job" / "result.txt").write_text("theirs")
        (out / "notes.txt").write_text(" and mine")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(type("Failing", (Tuned,), {hook: fail})(), loader(), out=out)
    assert sorted(path.name for path in out.rglob("*")) == ["notes.txt", "other-job", "result.txt"]
    assert (out / "other-job" / "result.txt").read_text() + (out / "notes.txt").read_text() == "theirs and mine"


# What has changed since the run began


def test_the_same_module_without_a_seed_gets_no_warning(finished, warned, capsys):
    fit(seeded(Tuned, seed=1), loader(), out=finished)
    assert not warned()
    assert "replace the newly initialised ones in self.backbone.0.weight" in capsys.readouterr().err


def test_one_changed_label_is_refused(finished):
    with pytest.raises(UserError, match="a label of train_loader has changed"):
        fit(seeded(Tuned), loader([LABELS[0], 1 - LABELS[1], *LABELS[2:]]), out=finished)


def test_a_changed_label_between_the_compared_examples_is_warned_about(out, warned, monkeypatch):
    monkeypatch.setattr("graftwork_lightning.identity._MAX_PROBES", 20)
    fit(seeded(Tuned), loader(), out=out)
    fit(seeded(Tuned), loader([LABELS[0], 1 - LABELS[1], *LABELS[2:]]), out=out)
    assert "the content of train_loader.dataset has changed" in warned()


@pytest.mark.parametrize(
    "change", [{"criterion": lambda logits, labels: F.nll_loss(logits, labels)}, {"SMOOTHING": 0.1}]
)
def test_a_changed_outside_loss_function_is_warned_about(change, finished, warned, monkeypatch):
    for name, value in change.items():
        monkeypatch.setitem(globals(), name, value)
    fit(seeded(Tuned), loader(), out=finished)
    assert "criterion, which loss uses, has changed" in warned()


def test_other_pretrained_weights_are_warned_about(finished, warned):
    module = seeded(Tuned)
    module.backbone.load_state_dict(seeded(Tuned, seed=1).backbone.state_dict())
    fit(module, loader(), out=finished)
    warning = warned()
    assert "other pretrained or initial weights in self.backbone.0.weight" in warning and "self.last" not in warning


def test_a_fingerprint_reads_only_a_part_of_a_huge_array():
    terabyte = np.broadcast_to(np.zeros(1, np.uint8), (2**40,))
    assert sum(block.nbytes for block in fingerprints._sampled(terabyte)) == 2**28


# The best checkpoint


def validating(logged, returns):
    """The loss under `best` is lowest after step 4, and any other after step 2."""

    def validation_step(self, batch):
        values = {"best": torch.tensor(-1.0 * self.global_step), "other": torch.tensor(1.0 * self.global_step)}
        self.log_dict({name: values[which] for name, which in logged.items()})
        return values.get(returns)

    return type("Validating", (Tuned,), {"validation_step": validation_step})()


@pytest.mark.parametrize(
    ("logged", "returns"),
    [
        ({"kl_loss": "other", "val_loss": "best"}, None),
        ({"val/kl_loss": "other", "loss/validation": "best"}, "other"),
        ({"val_kl_loss": "other"}, "best"),
        ({"val_mse_loss": "best"}, None),
    ],
)
def test_the_best_checkpoint_is_by_the_whole_loss(logged, returns, out):
    run = fit(validating(logged, returns), loader(), loader(), out=out, settings={"train.epochs": 2})
    assert run.best() == (4, -4)


def test_where_the_loss_is_unclear_the_user_is_asked(out):
    logged = {"kl_loss": "other", "reconstruction_loss": "best"}
    with pytest.raises(UserError, match=r"task\.monitor: validation logs kl_loss, reconstruction_loss, and it is not"):
        fit(validating(logged, None), loader(), loader(), out=out)
    settings = {"train.epochs": 2, "task.monitor": "reconstruction_loss"}
    assert fit(validating(logged, None), loader(), loader(), out=out, settings=settings).best() == (4, -4)


def test_naming_a_monitor_adds_no_validation(out):
    class Counting(Tuned):
        def validation_step(self, batch):
            seen.append((self.global_step, self.trainer.sanity_checking))
            self.log("score", 1.0)

    seen = []
    fit(Counting(), loader(), loader(), out=out, settings={"task.monitor": "score"})
    assert seen == [(0, True), (0, True), (2, False), (2, False)]


# A head beside an adapter


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"adapter.targets": ["backbone.0"]}, [1, 0, 2]),
        ({}, [1, 1, 2]),
        ({"adapter.targets": ["backbone.0"], "train.unfreeze": ["backbone.2"]}, [1, 2, 2]),
    ],
)
def test_a_new_head_trains_beside_the_adapter_and_is_saved(settings, ranks, out):
    """The ranks of the changes: 0 is frozen, 1 is the adapter, and 2 stands for more."""

    class Regressing(Tuned):
        def loss(self, batch):
            return F.mse_loss(self.last(self.backbone(batch[0])), batch[0][:, :2])

    settings = {"adapter": "lora", "adapter.rank": 1, **settings}
    start, module = seeded(Regressing), seeded(Regressing)
    fit(module, loader(), out=out, settings=settings)
    changes = [
        module.get_submodule(name).weight - start.get_submodule(name).weight
        for name in ("backbone.0", "backbone.2", "last")
    ]
    assert [min(2, torch.linalg.matrix_rank(change, atol=1e-6)) for change in changes] == ranks
    assert not torch.equal(module.last.bias, start.last.bias)
    fit(start, loader(), out=out, settings=settings)
    torch.testing.assert_close(start.state_dict(), module.state_dict())


def test_the_head_of_a_transformers_classifier_trains(out):
    from transformers import BertConfig, BertForSequenceClassification

    class Classifying(Tuned):
        def __init__(self):
            lightning.LightningModule.__init__(self)
            sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 4}
            self.model = BertForSequenceClassification(BertConfig(vocab_size=2, **sizes))

        def loss(self, batch):
            return self.model((batch[0] > 0).long(), labels=batch[1]).loss

    module = seeded(Classifying)
    start = copy.deepcopy(module.state_dict())
    fit(module, loader(), out=out, settings={"adapter": "lora", "adapter.rank": 1, "adapter.targets": ["value"]})
    changed = {name for name, weight in module.state_dict().items() if not torch.equal(weight, start[name])}
    adapted = "model.bert.encoder.layer.0.attention.self.value.weight"
    assert changed == {adapted, "model.classifier.weight", "model.classifier.bias"}


# Schedulers


class Halving:
    """A scheduler as people write it themselves."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.5**self.count


def warmed_up(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


class Keeping(Tuned):
    def __init__(self, make_scheduler):
        super().__init__()
        self.make_scheduler = make_scheduler

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.scheduler = self.make_scheduler(optimizer)
        return optimizer

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.scheduler.step()


@pytest.mark.parametrize(
    ("make_scheduler", "with_a_new_module"), [(warmed_up, True), (warmed_up, False), (Halving, True)]
)
def test_a_scheduler_that_the_module_keeps_continues(make_scheduler, with_a_new_module, out, warned):
    expected = seeded(Keeping, make_scheduler)
    optimizer = expected.configure_optimizers()
    for batch in list(loader()) * 3:
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
        expected.scheduler.step()

    module, settings = seeded(Keeping, make_scheduler), {"train.epochs": 3}
    fit(module, loader(), out=out, settings=settings, callbacks=pause_at(3))
    if with_a_new_module:
        module = seeded(Keeping, make_scheduler)
    fit(module, loader(), out=out, settings=settings)
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    assert not warned()


class Cycling(Tuned):
    def __init__(self, steps=None):
        super().__init__()
        self.steps = steps

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, self.steps or self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize(
    "build", [Cycling, lambda: Keeping(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 2))]
)
def test_more_epochs_than_one_cycle_has_are_refused_and_the_run_is_untouched(build, out):
    fit(build(), loader(), out=out)
    before = stored_bytes(out)
    with pytest.raises(UserError, match=r"OneCycleLR ends after 2 steps, but would be stepped 4 times.*another `out`"):
        fit(build(), loader(), out=out, settings={"train.epochs": 2})
    assert stored_bytes(out) == before


def test_a_cycle_that_is_too_short_is_refused_before_step_1(out):
    with pytest.raises(UserError, match=r"ends after 3 steps.*estimated_stepping_batches"):
        fit(Cycling(3), loader(), out=out, settings={"train.epochs": 2})
    assert not out.exists()


# Earlier releases


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_version_continues_and_holds_no_secret_afterwards(version, tmp_path):
    sample = shutil.copytree(Path(__file__).parents[2] / "formats" / f"lightning-{version}", tmp_path / "sample")
    expected = json.loads((sample / "expected.json").read_text())  # by the release that wrote it, never stopped
    code = runpy.run_path(str(sample / "module.py"))
    run = fit(module := code["Module"](), *code["loaders"](), out=sample / "run", settings={"train.epochs": 4})
    assert module.layer.weight[0].tolist() == pytest.approx(expected["weight"], rel=1e-5)
    assert run.best()[0] == expected["best_step"]
    assert b"an-example-key" not in stored_bytes(run.path)
