"""`fit`: check the arguments, start or resume the run, and hand the trained module back."""

from __future__ import annotations

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch.trainer import call
from torch import nn
from torch.utils.data import DataLoader

import graftwork
from graftwork import Event, RunFolder, UserError
from graftwork_lightning import attributes, identity, one_cycle, refusals
from graftwork_lightning.callbacks import checkpoint_settings, separate
from graftwork_lightning.components import ACTIVE, MODULES, _Lightning, renamed
from graftwork_lightning.session import Session
from graftwork_lightning.trainer import reporting_mistakes

log = logging.getLogger("graftwork")

Callback = Callable[[Event], Any]


@dataclass
class _Earlier:
    """The module before and after an earlier `fit` in this process, so that training is not mistaken for an edit."""

    run: Path
    began: identity.Description
    left: identity.Description
    attributes: dict[str, Any]
    initial_texts: set[str]


_earlier: WeakKeyDictionary[nn.Module, _Earlier] = WeakKeyDictionary()


def fit(
    module: nn.Module,
    train_loader: DataLoader[Any] | None = None,
    val_loader: DataLoader[Any] | None = None,
    *,
    datamodule: Any = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | Sequence[str] | None = None,
    callbacks: Sequence[Any] = (),
) -> graftwork.Run:
    """Train a LightningModule in place, or continue the run in `out`. Returns the run at its best checkpoint.

    The module is left with the last weights, an adapter merged into them. The data comes from the loaders, or else
    from the `datamodule` or the module. `settings` are those of `graftwork.train`. `callbacks` may mix Lightning's
    callbacks with functions of a graftwork event. Anything that is not supported raises `UserError`.
    """
    package = refusals.package_of(module)
    lightning_callbacks, functions = separate(callbacks, package)
    if datamodule is None and hasattr(train_loader, "train_dataloader"):  # as in `Trainer.fit(module, datamodule)`
        datamodule, train_loader = train_loader, None
    if datamodule is not None:
        refusals.check_datamodule(datamodule, package, train_loader is not None or val_loader is not None)
    task = graftwork.register(_Lightning)
    chosen, defaults = graftwork.resolve_settings(task, settings=settings), graftwork.resolve_settings(task)
    refusals.check_settings(chosen, defaults)
    run = Path(f"runs/{type(module).__name__}-{datetime.now():%Y%m%d-%H%M%S-%f}" if out is None else out)
    exists = (run / "run.json").exists()
    if exists and (other := RunFolder(run).manifest()["settings"]["task"]["name"]) != task:
        raise UserError(f'this is a run of "{other}". Name another `out`.', place=str(run))

    session = Session(module, run, chosen)
    refusals.check_module(module, session.trainer, chosen)
    with _attached(session):
        session.set_up(train_loader, val_loader, datamodule, lightning_callbacks)
        _apply_callbacks(session, defaults)
        _fill_in_intervals(session, defaults)
        session.is_resumed = exists and bool(RunFolder(run).checkpoints())
        if exists and not session.is_resumed and not chosen["adapter"]:
            log.warning("%s has no checkpoint, so it starts again, from the weights that the module has now.", run)
        with _checked_against_the_run(session) as description, _lent_to_the_kernel(session):
            observers: list[Callback] = [functools.partial(_observe, session, description), *functions]
            if exists:
                result = graftwork.resume(run, data=_rows(session), settings=chosen, callbacks=observers)
            else:
                result = _train(session, observers)
            if not session.has_started:  # the run had already finished, so only load its weights into the module
                graftwork.load(run, checkpoint="last", device="cpu").model  # noqa: B018
            elif result.manifest()["status"] == "finished" or session.trainer.should_stop:
                session.end()
                _write_media(session)
        call._call_teardown_hook(session.trainer)
    return result


def _rows(session: Session) -> list[dict[str, Any]]:
    counts = {"train": session.steps_per_epoch, "val": len(session.val_batches or ())}
    return [{"split": split, "batch": index} for split, count in counts.items() for index in range(count)]


def _train(session: Session, callbacks: Sequence[Callback]) -> graftwork.Run:
    run, existed = session.run, session.run.exists()
    with tempfile.TemporaryDirectory(prefix=f"{session.name}-") as folder:
        base = folder if session.settings["adapter"] else None  # any path makes the kernel call `import_base`
        try:
            return graftwork.train(
                _Lightning, _rows(session), out=run, base=base, settings=session.settings, callbacks=callbacks
            )
        except Exception:
            # If the first batch fails, delete the new run so that the same `out` can be used again.
            if session.has_started and session.step == 0:
                with suppress(OSError, UserError):
                    RunFolder(run).discard()
                    if not existed:
                        run.rmdir()  # it stays if something else was put there
            raise


def _apply_callbacks(session: Session, defaults: Mapping[str, Any]) -> None:
    """Let `ModelCheckpoint` and `EarlyStopping` decide the settings that the user has left at their defaults."""
    train = session.settings["train"]
    for key, value in checkpoint_settings(session.savers, session.steps_per_epoch).items():
        if train[key] == defaults["train"][key]:
            train[key] = value

    # Monitoring the step or the epoch keeps the latest checkpoints, as the kernel does anyway.
    monitoring = [saver for saver in session.savers if saver.monitor not in (None, "step", "epoch")]
    # EarlyStopping may also watch a training metric, which cannot pick the best checkpoint.
    monitoring += [stopper for stopper in session.trainer.early_stopping_callbacks if "val" in stopper.monitor]
    if monitoring and _has_default_monitor(session, defaults):
        session.settings["task"].update(monitor=monitoring[0].monitor, mode=monitoring[0].mode)
        session.monitor_source = "callbacks (monitor=...)"


def _has_default_monitor(session: Session, defaults: Mapping[str, Any]) -> bool:
    return all(session.settings["task"][key] == defaults["task"][key] for key in ("monitor", "mode"))


def _fill_in_intervals(session: Session, defaults: Mapping[str, Any]) -> None:
    """By default, validate after each epoch, and choose a logging interval that ends on each epoch's last step."""
    train, per_epoch = session.settings["train"], session.steps_per_epoch
    if not session.validates:
        asked = {"train.patience": train["patience"], "train.evaluate_every": train["evaluate_every"]}
        asked[session.monitor_source] = not _has_default_monitor(session, defaults)
        for name, value in asked.items():
            if value:
                raise UserError("this needs validation. Give val_loader, or leave it out.", place=name)
        train["evaluate_every"] = 0
    elif train["evaluate_every"] is None:
        train["evaluate_every"] = per_epoch
    if train["log_every"] == defaults["train"]["log_every"]:
        divisors = (steps for steps in range(1, train["log_every"] + 1) if per_epoch % steps == 0)
        session.trainer.log_every_n_steps = train["log_every"] = max(divisors)


def _observe(session: Session, description: identity.Description, event: Event) -> None:
    # Write this before the first checkpoint but after step 1, so that a run that fails in step 1 leaves no file.
    if (event.kind == "stepped" and event.step == 1) or (event.kind == "started" and event.total_steps == 0):
        identity.write(session.run, description)
    if event.kind == "stepped":
        session.end_step()
        if event.logged:
            for name, value in renamed(session.train_results.take()).items():
                event.log(name, value)
        _write_media(session)
        if session.trainer.should_stop and not session.has_stopped_early:
            event.stop()


def _write_media(session: Session) -> None:
    """Write the pictures, audio and text that were logged outside validation."""
    for name, content in session.trainer.logger.experiment._take().items():
        with graftwork.atomic(session.run / "media" / f"step-{session.step:08}" / name) as partial:
            partial.write_bytes(content)


@contextmanager
def _attached(session: Session) -> Iterator[None]:
    module, before = session.module, session.module._trainer
    module.trainer = session.trainer
    try:
        with session.cleanup, reporting_mistakes(module):
            yield
    except BaseException as error:
        call._call_callback_hooks(session.trainer, "on_exception", error)
        raise
    finally:
        module.trainer, module._metric_attributes, module._current_fx_name = before, None, None


@contextmanager
def _checked_against_the_run(session: Session) -> Iterator[identity.Description]:
    """Refuse to resume with a different module or data. On leaving, remember how training changed the module."""
    module, run, trainer = session.module, session.run.resolve(), session.trainer
    loaders = {"train_loader": trainer.train_dataloader, "val_loader": trainer.val_dataloaders}
    optimizer = identity.describe_optimization(session.optimization, session.total_steps)
    now = identity.describe(module, loaders)
    if (earlier := _earlier.get(module)) and earlier.run == run and session.is_resumed:
        now = identity.without_training(now, earlier.began, earlier.left)
        session.attributes.initial |= earlier.attributes
        session.attributes.initial_texts = earlier.initial_texts
    description = {part: now[part] | optimizer.get(part, {}) for part in now}
    before = identity.read(session.run) if session.is_resumed else description
    one_cycle.require_long_enough(session, before)
    identity.require_same(session.run, before, description)
    identity.report_other_weights(session.run, before, description, module, session.notes)
    try:
        yield description
    finally:
        initial, changed = session.attributes.initial, session.attributes.changed()
        left = identity.describe(module, loaders, warn=False)
        originals = {name: initial[name] for name in changed if name in initial}
        _earlier[module] = _Earlier(run, now, left, originals, session.attributes.initial_texts)


@contextmanager
def _lent_to_the_kernel(session: Session) -> Iterator[None]:
    """The kernel may adapt and replace layers. Afterwards, restore them and move the module to the CPU."""
    module, adapter = session.module, session.settings["adapter"]
    trainable, weights = attributes.trainable(module), set(module.parameters())
    MODULES[session.run.resolve()] = module
    token = ACTIVE.set(session)
    try:
        yield
    finally:
        ACTIVE.reset(token)
        module.zero_grad()
        module.cpu()
        if adapter and set(module.parameters()) != weights:
            cls = graftwork.component("adapter", adapter["name"])
            with torch.no_grad():
                cls(cls.Settings(**{key: value for key, value in adapter.items() if key != "name"})).merge(module)
        if adapter or session.settings["train"]["unfreeze"]:
            attributes.set_trainable(module, trainable)
        attributes.set_modes(module, session.modes)
        for device in graftwork.components("device").values():
            device.untune(module)
