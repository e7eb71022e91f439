"""All that the future of a module's training depends on, besides its weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from graftwork import UserError
from graftwork_lightning import attributes
from graftwork_lightning.refusals import overrides
from graftwork_lightning.values import NotPlain, copied, decode, encode

if TYPE_CHECKING:
    from graftwork_lightning.session import Session


def save(session: Session) -> dict[str, Any]:
    trainer, module, figures = session.trainer, session.module, session.figures
    if added := sorted(set(module.state_dict()) - session.weight_names):
        raise UserError(
            "a hook has added this weight, so the module that continues the run would lack it. "
            "Create it in __init__ or setup.",
            place=f"{session.name}.{added[0]}",
        )
    checkpoint = _lightning_checkpoint(session)
    given = set(checkpoint)
    session.call("on_save_checkpoint", checkpoint)
    try:
        own = encode({key: value for key, value in checkpoint.items() if key not in given})
    except NotPlain as error:
        raise UserError(
            f"it stores a {error}, and a checkpoint holds no objects. Store tensors, numbers and text.",
            place=f"{session.name}.on_save_checkpoint",
        ) from None
    return {
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "optimization": session.optimization.checkpoint_state(),
        "batches": session.train_batches.checkpoint_state(),
        "figures": copied(encode([figures.latest, figures.running, figures.unwritten])),
        "attributes": session.attributes.checkpoint_state(),
        "shortest_loss": session.takes_shortest_loss,
        "modes": session.modes,
        "trainable": attributes.trainable(module),
        "own": copied(own),
    }


def restore(session: Session, state: dict[str, Any]) -> None:
    """The weights are loaded already."""
    module, figures = session.module, session.figures
    session.trainer.global_step, session.trainer.current_epoch = state["step"], state["epoch"]
    # The first hooks run in each process, as under Lightning. What they did to the run, the checkpoint holds.
    has_hooks = overrides(module, "on_fit_start") or overrides(module, "on_train_start")
    weights = {name: copied(tensor) for name, tensor in _tensors(module).items()} if has_hooks else {}
    session.call_first_hooks(check_validation=False)
    for name, tensor in _tensors(module).items():
        if name in weights:
            tensor.detach().copy_(weights[name])
    session.trainer.logger.experiment._take()

    session.optimization.restore_state(state["optimization"], session.device)
    session.train_batches.restore_state(state["batches"])
    figures.latest, figures.running, figures.unwritten = decode(state["figures"], session.device)
    session.attributes.restore_state(state["attributes"], session.device)
    session.takes_shortest_loss = state.get("shortest_loss", True)
    session.modes = dict(state["modes"])
    attributes.set_modes(module, session.modes)
    attributes.set_trainable(module, state["trainable"])
    session.call("on_load_checkpoint", _lightning_checkpoint(session) | decode(state["own"], session.device))


def _lightning_checkpoint(session: Session) -> dict[str, Any]:
    return {
        "epoch": session.trainer.current_epoch,
        "global_step": session.trainer.global_step,
        "state_dict": session.module.state_dict(),
        "hyper_parameters": attributes.hparams(session.module),
    }


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
