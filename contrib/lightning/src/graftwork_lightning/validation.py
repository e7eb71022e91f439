"""A pass over the validation loader, between the module's hooks. The caller sets eval mode."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from graftwork import UserError, suggest, track
from graftwork_lightning import attributes
from graftwork_lightning.figures import Figures
from graftwork_lightning.refusals import package_of
from graftwork_lightning.values import copied

if TYPE_CHECKING:
    from graftwork_lightning.session import Session

log = logging.getLogger("graftwork")

_SANITY_BATCHES = 2
_VALIDATION_WORDS = {"val", "valid", "validation", "eval", "dev", "epoch"}


def validate(session: Session) -> dict[str, float]:
    assert session.val_batches is not None
    if not session.is_between_steps:
        session.end_batch()
        return _validate(session, len(session.val_batches))
    # A pause adds this validation, and the run must go on as if there had been none.
    changed, latest = session.attributes.changed(), dict(session.figures.latest)
    tensors = {buffer: buffer.clone() for buffer in session.module.buffers()}
    groups = session.optimization.optimizer.param_groups
    rates = [{"lr": copied(group["lr"])} if "lr" in group else {} for group in groups]
    metrics = _validate(session, len(session.val_batches))
    for group, rate in zip(groups, rates, strict=False):  # a hook may have stepped a scheduler
        group.update(rate)
    for buffer, before in tensors.items():
        buffer.copy_(before)
    session.attributes.restore(changed, session.device)
    session.figures.latest = latest
    return metrics


def _validate(session: Session, count: int) -> dict[str, float]:
    assert session.val_batches is not None
    trainer, metrics, returned = session.trainer, session.figures, Figures(session.module, package_of(session.module))
    trainer.training, trainer.validating, metrics.stage = False, not trainer.sanity_checking, "val"
    session.call("on_validation_start")
    session.call("on_validation_epoch_start")
    for index, loaded in enumerate(track(session.val_batches.first(count), "Validating", count)):
        returned.batch = batch = session.transferred(loaded)
        session.call("on_validation_batch_start", batch, index)
        outputs = session.call_step("validation_step", batch, index)
        session.call("on_validation_batch_end", outputs, batch, index)
        loss = outputs.get("loss", outputs.get("val_loss")) if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.ndim == 0:
            returned.add_to_mean("loss", loss)
    metrics.batch = None
    metrics.reduce()
    session.call("on_validation_epoch_end")
    metrics.end_epoch()
    session.call("on_validation_end")
    trainer.training, trainer.validating, metrics.stage = True, False, "train"

    logged = metrics.take("val")
    returned.reduce()
    name = _name_of_the_loss(logged, "loss" in returned.latest, session.takes_shortest_loss)
    if name is None:
        return logged | {name: float(value) for name, value in returned.latest.items()}
    session.say_once(f'The validation loss is "{name}".')
    return logged | {"loss": logged[name]}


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
    """`val_loss` in its usual spellings, such as `val/loss` and `loss/val`, but not `kl_loss` or `val_kl_loss`."""
    return set(re.findall(r"[^\W_]+", name.lower())) - _VALIDATION_WORDS == {"loss"}


def check(session: Session) -> None:
    """Lightning's sanity check, which finds a mistake in validation before an epoch is spent."""
    modes, latest = attributes.modes(session.module), dict(session.figures.latest)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(session.settings["train"]["precision"])
    experiment = session.trainer.logger.experiment
    drawn_before = experiment._take()
    session.module.eval()
    session.trainer.sanity_checking = True
    with torch.no_grad(), torch.autocast(session.device.type, dtype, enabled=dtype is not None):
        metrics = _validate(session, _SANITY_BATCHES)
    session.trainer.sanity_checking, session.figures.latest = False, latest
    experiment._take()
    experiment._files = drawn_before
    attributes.set_modes(session.module, modes)
    monitor = session.settings["task"]["monitor"]
    if monitor == "loss" and monitor not in metrics and any(map(_is_a_loss, metrics)):
        raise UserError(
            f"validation logs {', '.join(metrics)}, and it is not clear which of them picks the best checkpoint. "
            'Name it in task.monitor, log the whole loss as "val_loss", or return it from validation_step.',
            place="task.monitor",
        )
    if monitor not in metrics and (monitor != "loss" or session.settings["train"]["patience"]):
        raise UserError(f'validation logs no "{monitor}". {suggest(monitor, metrics)}', place="task.monitor")
    if monitor not in metrics:
        log.warning("Validation gives no loss, so the last checkpoint counts as the best. See task.monitor.")
