"""Connects the loaders to the Trainer's loops, wrapped in `Batches` so that they can be resumed."""

from __future__ import annotations

import warnings
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from graftwork import UserError
from graftwork_lightning.batches import Batches
from graftwork_lightning.refusals import check_loader, overrides


def attach(trainer: Any, seed: int) -> tuple[Batches, Batches | None]:
    """The training and validation batches, from the arguments of `fit`, the DataModule or the module."""
    module, fit_loop, val_loop = trainer.lightning_module, trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    if not fit_loop._data_source.is_defined():
        raise UserError(
            "there is none. Give train_loader, or a datamodule with train_dataloader.", place="train_loader"
        )
    train_batches = _attach(fit_loop, "train_loader", seed)
    fit_loop.max_batches = len(train_batches)

    if not trainer.enable_validation:
        if not val_loop._data_source.is_module() and not overrides(module, "validation_step"):
            raise UserError(
                f"{type(module).__name__} has no validation_step. Write it, or give none.", place="val_loader"
            )
        return train_batches, None
    val_batches = _attach(val_loop, "val_loader", seed)
    if val_batches is not None:
        val_loop._max_batches = [len(val_batches)]
    return train_batches, val_batches


def _attach(loop: Any, name: str, seed: int) -> Any:
    loader = loop._data_source.dataloader()
    if loader is None and name == "val_loader":
        return None
    check_loader(name, loader)
    batches = Batches(name, loader, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")  # a deprecation inside Lightning, which the user cannot fix
        loop._combined_loader = CombinedLoader(loader, "sequential")
    loop._combined_loader._flattened = [batches]  # the loop reads this; `trainer.train_dataloader` is unchanged

    return batches


class NextBatch:
    """The data fetcher for one call of the training loop's `advance`."""

    def __init__(self, batches: Batches, trainer: Any) -> None:
        self._batches = batches
        self._epoch = trainer.current_epoch
        self._index = trainer.fit_loop.epoch_loop.batch_idx + 1
        self.done = self._index + 1 == len(batches)

    def __next__(self) -> tuple[Any, int, int]:
        return self._batches.take(self._epoch, self._index), self._index, 0
