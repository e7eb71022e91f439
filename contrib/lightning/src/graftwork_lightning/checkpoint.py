"""Saving and restoring everything that training depends on, besides the module's weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning.pytorch.trainer import call
from torch import Tensor, nn

from graftwork import UserError
from graftwork_lightning import attributes, callbacks
from graftwork_lightning.refusals import overrides
from graftwork_lightning.values import copied, decode, encode, encode_or_refuse

if TYPE_CHECKING:
    from graftwork_lightning.session import Session


def save(session: Session) -> dict[str, Any]:
    trainer, module, results = session.trainer, session.module, session.train_results
    if added := sorted(set(module.state_dict()) - session.weight_names):
        raise UserError(
            "a hook has added this weight, so the module that resumes the run would lack it. "
            "Create it in __init__ or setup.",
            place=f"{session.name}.{added[0]}",
        )
    states = {
        name: copied(encode_or_refuse(holder.state_dict(), f"{name}.state_dict"))
        for name, holder in _stateful(session).items()
    }
    checkpoint = _lightning_checkpoint(session)
    given = set(checkpoint)
    call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
    own = {key: value for key, value in checkpoint.items() if key not in given}
    metrics = [trainer.callback_metrics, {"train": results.running_sums()}, {"train": results.unwritten}]
    return {
        "step": session.step,
        "global_step": trainer.global_step,
        "stopped_early_of": session.total_steps if session.has_stopped_early else None,
        "optimization": session.optimization.checkpoint_state(),
        "gradients": copied(encode(session.gradients)),
        "batches": session.train_batches.checkpoint_state(),
        "figures": copied(encode(metrics)),
        "attributes": session.attributes.checkpoint_state(),
        "states": states,
        "shortest_loss": session.takes_shortest_loss,
        "modes": session.modes,
        "trainable": attributes.trainable(module),
        "own": copied(encode_or_refuse(own, f"{session.name}.on_save_checkpoint")),
    }


def restore(session: Session, state: dict[str, Any]) -> None:
    """Restore what `save` returned, after the kernel has loaded the weights. Older checkpoints lack some keys."""
    trainer, module, device = session.trainer, session.module, session.device
    session.move_to(state["step"], state.get("global_step", state["step"]))
    session.has_stopped_early = state.get("stopped_early_of") == session.total_steps  # unless it was made longer
    for name, holder in _stateful(session).items():
        if name in state.get("states", ()) and (stored := decode(state["states"][name], device)):
            holder.load_state_dict(stored)
    _repeat_first_hooks(session)

    session.optimization.restore_state(state["optimization"], device)
    session.gradients = decode(state.get("gradients"), device) or {}
    session.train_batches.restore_state(state["batches"])
    session.attributes.restore_state(state["attributes"], device)
    latest, sums, unwritten = decode(state["figures"], device)
    trainer._logger_connector._callback_metrics = latest
    session.train_results.restore_sums(sums["train"], module)
    session.train_results.unwritten = unwritten["train"]
    session.takes_shortest_loss = state.get("shortest_loss", True)
    session.modes = dict(state["modes"])
    attributes.set_modes(module, session.modes)
    attributes.set_trainable(module, state["trainable"])

    checkpoint = _lightning_checkpoint(session) | decode(state["own"], device)
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
    call._call_callbacks_on_load_checkpoint(trainer, checkpoint)


def _repeat_first_hooks(session: Session) -> None:
    """Call `on_fit_start` and `on_train_start` again on resuming, as Lightning does, and then undo their effects.

    The checkpoint already includes what they did to the weights and the callbacks' states.
    """
    module = session.module
    has_hooks = session.callbacks or overrides(module, "on_fit_start") or overrides(module, "on_train_start")
    weights = {name: copied(tensor) for name, tensor in _tensors(module).items()} if has_hooks else {}
    with callbacks.keeping_states(list(_stateful(session).values())):
        session.call_first_hooks(check_validation=False)
    for name, tensor in _tensors(module).items():
        if name in weights:
            tensor.detach().copy_(weights[name])
    session.trainer.logger.experiment._take()


def _stateful(session: Session) -> dict[str, Any]:
    datamodule = session.trainer.datamodule
    return session.callbacks if datamodule is None else session.callbacks | {"datamodule": datamodule}


def _lightning_checkpoint(session: Session) -> dict[str, Any]:
    return {
        "epoch": max(session.step - 1, 0) // session.steps_per_epoch,
        "global_step": session.trainer.global_step,
        "pytorch-lightning_version": session.package.__version__,
        "state_dict": session.module.state_dict(),
        "hyper_parameters": attributes.hparams(session.module),
        "callbacks": call._call_callbacks_state_dict(session.trainer),
    }


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])
