"""`self.trainer`: the part of Lightning's Trainer that a module reads."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from graftwork_lightning.figures import Figures
from graftwork_lightning.logger import Logger, StandIn


class Trainer(StandIn):
    path = "self.trainer"

    current_epoch = 0
    global_step = 0
    max_epochs: int
    max_steps: int
    estimated_stepping_batches: int
    num_training_batches: int
    num_val_batches: list[int]
    is_last_batch = False
    should_stop = False
    training = True
    validating = False
    sanity_checking = False
    train_dataloader: Any
    val_dataloaders: Any
    optimizers: list[torch.optim.Optimizer]
    lr_scheduler_configs: list[Any]
    lightning_module: Any
    model: Any
    logger: Logger
    loggers: list[Logger]
    log_dir: str
    default_root_dir: str
    log_every_n_steps: int
    gradient_clip_val: float | None
    precision: str

    # One process, one batch a step, and nothing but fitting.
    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    is_global_zero = True
    testing = predicting = fast_dev_run = barebones = False
    progress_bar_callback = gradient_clip_algorithm = None

    def __init__(self, module: Any, figures: Figures, run: Path, package: str, train: dict[str, Any]) -> None:
        self.lightning_module = self.model = module
        self.logger = Logger(figures, run, package)
        self.loggers = [self.logger]
        self.log_dir = self.default_root_dir = str(run)
        self.optimizers, self.lr_scheduler_configs = [], []
        self.max_steps = -1 if train["steps"] is None else train["steps"]
        self.max_epochs = -1 if train["epochs"] is None else train["epochs"]
        self.log_every_n_steps, self.gradient_clip_val = train["log_every"], train["clip_norm"] or None
        self.precision = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(train["precision"], "32-true")

        # What LightningModule's own methods read: `log`, `all_gather`, `optimizers` and `clip_gradients`.
        self._results = figures
        self._logger_connector = SimpleNamespace(should_reset_tensors=lambda hook: False)
        self._accelerator_connector = SimpleNamespace(is_distributed=False)
        self.strategy = _Strategy(self.optimizers)
        self.precision_plugin = SimpleNamespace(clip_gradients=_clip_gradients)

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self._results.latest

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self._results.latest

    def _set_loaders(self, train: Any, val: Any) -> None:
        self.train_dataloader, self.num_training_batches = train, len(train)
        self.val_dataloaders, self.num_val_batches = val, [] if val is None else [len(val)]
        if self.max_epochs == -1:
            self.estimated_stepping_batches = self.max_steps
        else:
            self.estimated_stepping_batches = self.max_epochs * len(train)


class _Strategy(StandIn):
    path = "self.trainer.strategy"

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._lightning_optimizers = optimizers

    def reduce(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor


def _clip_gradients(optimizer: torch.optim.Optimizer, limit: float, algorithm: str) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if limit > 0 and algorithm == "value":
        torch.nn.utils.clip_grad_value_(weights, limit)
    elif limit > 0:
        torch.nn.utils.clip_grad_norm_(weights, limit)
