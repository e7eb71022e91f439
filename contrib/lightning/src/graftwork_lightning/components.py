"""The task, optimizer and strategy through which the kernel drives a `Session`. Each example stands for one step."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

import graftwork
from graftwork import Assets, Base, Context, Dataset, Evaluation, Example, Imported, Item, Step, UserError, setting
from graftwork_lightning import checkpoint, heads, validation
from graftwork_lightning.export import CkptExporter
from graftwork_lightning.precision import learning_rate
from graftwork_lightning.session import Session

log = logging.getLogger("graftwork")

ACTIVE: ContextVar[Session | None] = ContextVar("session", default=None)
"""The session of the `fit` call that is training."""
MODULES: WeakValueDictionary[Path, nn.Module] = WeakValueDictionary()
"""The module that this process trained in each run. A run stores no code, so `run.model` is a copy of this."""

_HEADS = "heads"
_RESERVED = ("step", "split", "loss", "lr", "grad_norm", "examples", "seconds", "penalty", "skipped")


def renamed(metrics: Mapping[str, float]) -> dict[str, float]:
    """Prefix the names that would clash with those the kernel itself writes to metrics.jsonl."""
    return {f"module/{name}" if name in _RESERVED else name: value for name, value in metrics.items()}


class LightningSettings(graftwork.Settings):
    monitor: str = setting("loss", "The validation metric that picks the best checkpoint.")
    mode: Literal["min", "max"] = setting("min", "Whether its lowest or its highest value is best.")
    accumulate_grad_batches: int = setting(1, "How many batches of the loader make one optimizer step.", ge=1)


class _Lightning(graftwork.Task):
    Settings = LightningSettings
    checks_monitor = True  # the sanity check does it; an extra validation would call the module's hooks
    defaults = {
        "optimizer": "_lightning_optimizer",
        "train.strategy": "_lightning_strategy",
        "train.epochs": 1,
        "train.batch_size": 1,
        "train.holdout": 0,
        "train.clip_norm": None,
        "train.precision": "fp32",
        "train.frozen": "fp32",
    }

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        name = f"module/{settings.monitor}" if settings.monitor in set(_RESERVED) - {"loss"} else settings.monitor
        self.monitor = graftwork.Monitor(name, settings.mode)
        self._module = MODULES.get(assets.folder.parent.resolve())
        self._heads: list[str] = assets.get(_HEADS, [])

    def read(self, source: graftwork.Source) -> Iterable[Example]:
        rows: Any = source.data
        _require_session()
        return [Example(row, split=row["split"]) for row in rows]

    def describe(self, dataset: Dataset) -> Iterable[str]:
        return ["Each example stands for the batches of one step, or for one validation batch."]

    def collate(self, items: Sequence[Item], dataset: Dataset) -> None:
        """There is nothing to collate: the session loads each step's batches itself."""

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported:
        """With an adapter, store the module's weights once as the base model, so checkpoints hold only the adapter."""
        session = _require_session()
        targets = session.settings["adapter"].get("targets") or ()
        assets[_HEADS] = heads.find(session.module, targets, session.optimization.weights())
        if assets[_HEADS]:
            log.info("Trained in full beside the adapter, as the model's head: %s.", ", ".join(assets[_HEADS]))
        elif not session.settings["train"]["unfreeze"]:
            log.info("Only the adapter trains. If the module has new layers, name them in train.unfreeze.")
        return Imported(
            {name: value for name, value in session.module.state_dict().items() if isinstance(value, Tensor)}
        )

    def build(self) -> nn.Module:
        if session := ACTIVE.get():
            for note in session.notes:
                session.log_once(note)
            return session.module
        if self._module is None:
            raise UserError(_ONLY_BY_FIT)
        return copy.deepcopy(self._module).cpu()

    def load_base(self, model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        """Report the head as newly initialised, so that the kernel trains and saves it."""
        new = {name: 0 for name, _ in model.named_parameters() if self._is_in_a_head(name)}
        return {**super().load_base(model, weights), **new}

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        layers = super().adapter_targets(model)
        return [name for name in layers if not self._is_in_a_head(name)] or layers

    def _is_in_a_head(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{head}.") for head in self._heads)

    def before_epoch(self, model: Any, dataset: Dataset, context: Context) -> Mapping[str, Tensor]:
        _require_session().begin_epoch()
        return {}

    def loss(self, model: Any, batch: None, step: Step) -> Tensor:
        if step.number == 0:  # validation, which `evaluate` runs through Lightning's own loop instead
            return torch.zeros(1)
        return _require_session().take_step().reshape(1).requires_grad_()  # or the kernel would build a graph for it

    def evaluate(self, model: Any, dataset: Dataset, context: Context) -> Evaluation:
        session = _require_session()
        metrics = validation.validate(session)
        loss = metrics.pop("loss", math.nan)
        return Evaluation({"loss": loss, **renamed(metrics)}, session.trainer.logger.experiment._take())

    def predict(self, model: Any, rows: Sequence[graftwork.Record], options: Any) -> Iterable[graftwork.Output]:
        raise UserError("A LightningModule predicts by itself. Call your module, or run.model.")

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        return {"ckpt": CkptExporter()}

    def checkpoint_state(self) -> Any:
        return checkpoint.save(_require_session())

    def restore_state(self, state: Any) -> None:
        checkpoint.restore(_require_session(), state)


class _LightningOptimizer(graftwork.Optimizer):
    def build(self, groups: list[dict[str, Any]], model: nn.Module) -> torch.optim.Optimizer:
        session = _require_session()
        if not session.has_started:
            session.placed(next(model.parameters()).device)
        # The kernel gets a placeholder, from which it reads the learning rate and, in fp16, detects an overflow.
        return torch.optim.Optimizer([torch.zeros((), device=session.device)], {"lr": 0.0, "weight_decay": 0.0})

    def has_converged(self) -> bool:
        return _require_session().has_stopped_early


class _LightningStrategy(graftwork.Strategy):
    """Reports each step to the kernel. Lightning's loop has already done the backward pass and update, in `loss`."""

    def wrap(self, fabric: Any, objective: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._objective = objective
        self._scaler = getattr(fabric.strategy.precision, "scaler", None)
        self._optimizer = optimizers[0]

    def backward(self, last: bool, *arguments: Any) -> None:
        session = _require_session()
        if self._scaler:
            session.precision.loss_scale = self._scaler.scale(torch.ones((), device=session.device))
        self._objective(*arguments)

        first = session.trainer.optimizers[0]
        group = self._optimizer.param_groups[0]
        group["lr"] = session.precision.learning_rates.get(first, learning_rate(first))
        if self._scaler:
            group["params"][0].grad = self.gradient_norms(list(session.module.parameters())).sum()

    @staticmethod
    def gradients(parameters: Sequence[Tensor]) -> list[Any]:
        return []

    def gradient_norms(self, parameters: Sequence[Tensor]) -> Tensor:
        norms = _require_session().precision.norms
        zero = torch.zeros((), device=self.world.device)
        return torch.stack([norms.get(parameter, zero) for parameter in parameters]).float()

    def step(self, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], factor: float) -> None:
        """The module's own optimizers have stepped already."""


def _require_session() -> Session:
    if (session := ACTIVE.get()) is None:
        raise UserError(_ONLY_BY_FIT)
    return session


_ONLY_BY_FIT = (
    "This is the run of a LightningModule, and a run holds no code. To resume it, or to load its last weights into "
    "your module, call graftwork_lightning.fit as before. The run that fit returns can be tested and exported."
)
