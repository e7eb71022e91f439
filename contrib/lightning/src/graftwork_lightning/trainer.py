"""Making `self.trainer`: Lightning's own Trainer, with nothing that prints, logs or saves by itself."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from graftwork import UserError
from graftwork_lightning.logger import Logger
from graftwork_lightning.metrics import Results
from graftwork_lightning.precision import CheckedPrecision
from graftwork_lightning.refusals import package_of


def quiet_trainer(module: Any, **options: Any) -> Any:
    """A Trainer for one process, of the package that `module` comes from."""
    package = importlib.import_module(package_of(module))
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    environment = environments.LightningEnvironment()  # a SLURM job must not be taken for ours
    with _without_notes():
        return package.Trainer(**{"devices": 1, "plugins": [environment], **quiet, **options})


def make_trainer(module: Any, run: Path, settings: Mapping[str, Any]) -> Any:
    """The Trainer whose loops a session advances. The kernel moves the module to its device."""
    train = settings["train"]
    trainer = quiet_trainer(
        module,
        accelerator="cpu",
        max_epochs=-1 if train["epochs"] is None else train["epochs"],
        max_steps=-1 if train["steps"] is None else train["steps"],
        accumulate_grad_batches=settings["task"]["accumulate_grad_batches"],
        gradient_clip_val=train["clip_norm"] or None,
        log_every_n_steps=train["log_every"],
        default_root_dir=run,
    )
    trainer.strategy.precision_plugin = CheckedPrecision(train["precision"])
    trainer.strategy.checkpoint_io = _OutsideTheRun(run)
    trainer.strategy.connect(module)
    trainer.state.fn = importlib.import_module(f"{package_of(module)}.trainer.states").TrainerFn.FITTING
    trainer.training = True

    trainer.fit_loop.epoch_loop._results = Results(training=True)
    trainer.fit_loop.epoch_loop.val_loop._results = Results(training=False)
    trainer._logger_connector.log_metrics = lambda metrics, step=None: None  # `Results` keeps them for metrics.jsonl
    trainer.loggers = [Logger(trainer, run, package_of(module))]
    return trainer


@contextmanager
def reporting_mistakes(module: Any) -> Iterator[None]:
    """Turn Lightning's complaints about the module into graftwork's kind of error."""
    exceptions = importlib.import_module(f"{package_of(module)}.utilities.exceptions")
    try:
        yield
    except exceptions.MisconfigurationException as error:
        hook = f".{module._current_fx_name}" if module._current_fx_name else ""
        raise UserError(str(error), place=type(module).__name__ + hook) from error


class _OutsideTheRun(TorchCheckpointIO):
    """For `trainer.save_checkpoint`."""

    def __init__(self, run: Path) -> None:
        self._run = run.resolve()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path).resolve().is_relative_to(self._run):
            raise UserError("a .ckpt file is a pickle, which a run may not hold. Save it elsewhere.", place=str(path))
        super().save_checkpoint(checkpoint, path, storage_options)


@contextmanager
def _without_notes() -> Iterator[None]:
    """A new Trainer lists the accelerators that it has found, which says nothing about the one that will train."""
    logger = rank_zero_module.log
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU available but not used")
            yield
    finally:
        logger.setLevel(level)
