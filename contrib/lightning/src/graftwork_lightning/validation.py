"""Running Lightning's validation loop, and finding the loss among what it logs."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch.trainer.call import _call_lightning_module_hook
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor

from graftwork import UserError, suggest
from graftwork_lightning import callbacks
from graftwork_lightning.values import copied

if TYPE_CHECKING:
    from graftwork_lightning.session import Session

log = logging.getLogger("graftwork")

_VALIDATION_WORDS = {"val", "valid", "validation", "eval", "dev", "epoch"}


def validate(session: Session) -> dict[str, float]:
    if session.is_between_steps:
        return _validate_without_effects(session)
    return _validate(session)


def _validate_without_effects(session: Session) -> dict[str, float]:
    """Run the extra validation that the kernel adds at a pause. Training must go on as if it had not happened."""
    trainer = session.trainer
    changed = session.attributes.changed()
    latest = dict(trainer.callback_metrics)
    gradients, modes, should_stop = session.gradients, session.modes, trainer.should_stop
    buffers = {buffer: buffer.clone() for buffer in session.module.buffers()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups if "lr" in group]
    learning_rates = [copied(group["lr"]) for group in groups]
    with callbacks.keeping_states(trainer.callbacks):
        metrics = _validate(session)
    for group, learning_rate in zip(groups, learning_rates, strict=True):  # a hook may have stepped a scheduler
        group["lr"] = learning_rate
    for buffer, before in buffers.items():
        buffer.copy_(before)
    session.attributes.restore(changed, session.device)
    session.gradients, session.modes, trainer.should_stop = gradients, modes, should_stop
    trainer._logger_connector._callback_metrics = latest
    return metrics


def _validate(session: Session) -> dict[str, float]:
    trainer = session.trainer

    def run_loop() -> None:
        place_in_training = trainer._logger_connector._first_loop_iter
        trainer.validating = True
        _call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        session.epoch_loop.val_loop.run()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = place_in_training

    return _measure(session, run_loop)


def _measure(session: Session, run_loop: Callable[[], None]) -> dict[str, float]:
    session.val_results.last_epoch.clear()
    returned = _ReturnedLoss()
    session.trainer.callbacks.append(returned)
    with session.running():
        run_loop()
    session.trainer.callbacks.remove(returned)
    session.epoch_loop.val_loop._combined_loader.reset()  # ends the loader's workers

    logged = session.val_results.take()
    monitor = session.settings["task"]["monitor"]
    if monitor in session.val_results.last_epoch:  # also if it is logged as NAME_epoch, or with logger=False
        logged.setdefault(monitor, float(session.val_results.last_epoch[monitor]))
    returned_loss = {key: float(mean) for key, mean in returned.results.metrics(on_step=False)["log"].items()}
    name = _name_of_the_loss(logged, bool(returned_loss), session.takes_shortest_loss)
    if name is None:
        return logged | returned_loss
    session.log_once(f'The validation loss is "{name}".')
    return logged | {"loss": logged[name]}


class _ReturnedLoss(Callback):
    """Averages the loss that `validation_step` returns."""

    def __init__(self) -> None:
        self.results = _ResultCollection(training=False)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loss = outputs.get("loss", outputs.get("val_loss")) if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.ndim == 0:
            self.results.batch = batch
            self.results.batch_size = None
            self.results.log("validation_step", "loss", loss)


def _name_of_the_loss(logged: Iterable[str], is_returned: bool, takes_shortest: bool) -> str | None:
    losses = sorted(filter(_is_a_loss, logged), key=len)
    for name in losses:
        if takes_shortest or _is_the_whole_loss(name):
            return name
    is_the_only_one = len(losses) == 1 and "val" in losses[0].lower() and not is_returned  # such as val_mse_loss
    return losses[0] if is_the_only_one else None


def _is_a_loss(name: str) -> bool:
    return "loss" in name.lower()


def _is_the_whole_loss(name: str) -> bool:
    """True for `val_loss` and its usual spellings, like `val/loss` and `loss/val`, but not for `val_kl_loss`."""
    return set(re.findall(r"[^\W_]+", name.lower())) - _VALIDATION_WORDS == {"loss"}


def check(session: Session) -> None:
    """Lightning's sanity check, which finds a mistake in validation before an epoch is spent."""
    experiment = session.trainer.logger.experiment
    files_before = dict(experiment._files)
    metrics = _measure(session, session.trainer._run_sanity_check)
    experiment._files = files_before  # discard the images and audio of the sanity check

    logged = [*metrics, *session.val_results.last_epoch]
    for stopper in session.trainer.early_stopping_callbacks:
        if stopper.strict and "val" in stopper.monitor and stopper.monitor not in logged:
            cause = f'validation logs no "{stopper.monitor}". {suggest(stopper.monitor, logged)}'
            raise UserError(cause, place="EarlyStopping(monitor=...)")
    monitor = session.settings["task"]["monitor"]
    if monitor == "loss" and monitor not in metrics and any(map(_is_a_loss, metrics)):
        raise UserError(
            f"validation logs {', '.join(metrics)}, and it is not clear which of them picks the best checkpoint. "
            'Name it in task.monitor, log the whole loss as "val_loss", or return it from validation_step.',
            place="task.monitor",
        )
    if monitor not in metrics and (monitor != "loss" or session.settings["train"]["patience"]):
        raise UserError(f'validation logs no "{monitor}". {suggest(monitor, metrics)}', place=session.monitor_source)
    if monitor not in metrics:
        log.warning("Validation gives no loss, so the last checkpoint counts as the best. See task.monitor.")
