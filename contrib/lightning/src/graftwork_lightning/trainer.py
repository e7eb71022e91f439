"""Creates `self.trainer`: Lightning's own Trainer, set up so that it prints, logs and saves nothing."""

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


def quiet_trainer(package: Any, **options: Any) -> Any:
    """A single-process Trainer from this Lightning package."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    environment = environments.LightningEnvironment()  # so that a SLURM job is not auto-detected
    with _silenced():
        return package.Trainer(**{"devices": 1, "plugins": [environment], **quiet, **options})


def make_trainer(module: Any, run: Path, settings: Mapping[str, Any]) -> Any:
    """The Trainer whose loops a `Session` drives. It is set to the CPU, because the kernel moves the module itself."""
    train = settings["train"]
    package = package_of(module)
    trainer = quiet_trainer(
        package,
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
    trainer.state.fn = package.trainer.states.TrainerFn.FITTING
    trainer.training = True

    trainer.fit_loop.epoch_loop._results = Results(training=True)
    trainer.fit_loop.epoch_loop.val_loop._results = Results(training=False)
    trainer._logger_connector.log_metrics = lambda metrics, step=None: None  # `Results` keeps them for metrics.jsonl
    trainer.loggers = [Logger(trainer, run, package.loggers.TensorBoardLogger)]
    return trainer


@contextmanager
def reporting_mistakes(module: Any) -> Iterator[None]:
    """Turn Lightning's `MisconfigurationException` into a `UserError` that names the hook."""
    try:
        yield
    except package_of(module).utilities.exceptions.MisconfigurationException as error:
        hook = f".{module._current_fx_name}" if module._current_fx_name else ""
        raise UserError(str(error), place=type(module).__name__ + hook) from error


class _OutsideTheRun(TorchCheckpointIO):
    """Stops `trainer.save_checkpoint` from writing a pickle into the run's folder."""

    def __init__(self, run: Path) -> None:
        self._run = run.resolve()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path).resolve().is_relative_to(self._run):
            raise UserError("a .ckpt file is a pickle, which a run may not hold. Save it elsewhere.", place=str(path))
        super().save_checkpoint(checkpoint, path, storage_options)


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence a new Trainer's list of accelerators, which is misleading since the kernel chooses the device."""
    logger = rank_zero_module.log
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU available but not used")
            yield
    finally:
        logger.setLevel(level)
