"""The task, optimizer and strategy through which the kernel drives a `Session`. One example stands for one step."""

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
"""By run, the module that this process has trained. A run stores no code, so its models are copies of that."""

_HEADS = "heads"
_RESERVED = ("step", "split", "loss", "lr", "grad_norm", "examples", "seconds", "penalty", "skipped")


def renamed(metrics: Mapping[str, float]) -> dict[str, float]:
    """With a prefix on the names that the kernel itself writes to metrics.jsonl."""
    return {f"module/{name}" if name in _RESERVED else name: value for name, value in metrics.items()}


class LightningSettings(graftwork.Settings):
    monitor: str = setting("loss", "The validation metric that picks the best checkpoint.")
    mode: Literal["min", "max"] = setting("min", "Whether its lowest or its highest value is best.")
    accumulate_grad_batches: int = setting(1, "How many batches of the loader make one optimizer step.", ge=1)


class _Lightning(graftwork.Task):
    Settings = LightningSettings
    checks_monitor = True  # in the sanity check, since the module's hooks would notice an extra validation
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

    @property
    def session(self) -> Session:
        return _require_session()

    def read(self, source: graftwork.Source) -> Iterable[Example]:
        rows: Any = source.data
        _require_session()
        return [Example(row, split=row["split"]) for row in rows]

    def describe(self, dataset: Dataset) -> Iterable[str]:
        return ["Each example stands for the batches of one step, or for one validation batch."]

    def collate(self, items: Sequence[Item], dataset: Dataset) -> None:
        """The step's number says which batch is due, and the session loads it."""

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported:
        """Under an adapter the module's weights are stored once, so that checkpoints need hold only the adapter."""
        session = _require_session()
        targets = session.settings["adapter"].get("targets") or ()
        assets[_HEADS] = heads.find(session.module, targets, session.optimization.all_names())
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
                session.say_once(note)
            return session.module
        if self._module is None:
            raise UserError(_ONLY_BY_FIT)
        return copy.deepcopy(self._module).cpu()

    def load_base(self, model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        """A head counts as newly initialised, so the kernel trains and saves it."""
        new = {name: 0 for name, _ in model.named_parameters() if self._is_in_a_head(name)}
        return {**super().load_base(model, weights), **new}

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        layers = super().adapter_targets(model)
        return [name for name in layers if not self._is_in_a_head(name)] or layers

    def _is_in_a_head(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{head}.") for head in self._heads)

    def before_epoch(self, model: Any, dataset: Dataset, context: Context) -> Mapping[str, Tensor]:
        self.session.begin_epoch()
        return {}

    def loss(self, model: Any, batch: None, step: Step) -> Tensor:
        if step.number == 0:  # `evaluate` validates, in the loader's order and between the module's hooks
            return torch.zeros(1)
        return self.session.take_step().reshape(1).requires_grad_()  # spares the kernel a graph of its own

    def evaluate(self, model: Any, dataset: Dataset, context: Context) -> Evaluation:
        metrics = validation.validate(self.session)
        loss = metrics.pop("loss", math.nan)
        return Evaluation({"loss": loss, **renamed(metrics)}, self.session.trainer.logger.experiment._take())

    def predict(self, model: Any, rows: Sequence[graftwork.Record], options: Any) -> Iterable[graftwork.Output]:
        raise UserError("A LightningModule predicts by itself. Call your module, or run.model.")

    def exporters(self) -> Mapping[str, graftwork.Exporter]:
        return {"ckpt": CkptExporter()}

    def checkpoint_state(self) -> Any:
        return checkpoint.save(self.session)

    def restore_state(self, state: Any) -> None:
        checkpoint.restore(self.session, state)


class _LightningOptimizer(graftwork.Optimizer):
    def build(self, groups: list[dict[str, Any]], model: nn.Module) -> torch.optim.Optimizer:
        session = _require_session()
        if not session.has_started:
            session.placed(next(model.parameters()).device)
        return _Placeholder(session.device)

    def has_converged(self) -> bool:
        return _require_session().has_stopped_early


class _Placeholder(torch.optim.Optimizer):
    """What the kernel takes for the optimizer. It reads the learning rate here, and in fp16 looks for an overflow."""

    def __init__(self, device: torch.device) -> None:
        super().__init__([torch.zeros((), device=device)], {"lr": 0.0, "weight_decay": 0.0})


class _LightningStrategy(graftwork.Strategy):
    """Lightning's loop makes the backward pass and the update within `loss`. This tells the kernel what happened."""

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
