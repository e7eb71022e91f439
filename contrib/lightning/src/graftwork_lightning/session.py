"""One call of `fit`: the module's hooks, in the order in which Lightning's Trainer calls them."""

from __future__ import annotations

import inspect
import itertools
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork import UserError
from graftwork_lightning import attributes, checkpoint, validation
from graftwork_lightning.batches import Batches
from graftwork_lightning.figures import Figures
from graftwork_lightning.optimization import Optimization
from graftwork_lightning.refusals import NO_SHORT_EPOCH, check_loader, check_weights, overrides, package_of
from graftwork_lightning.trainer import Trainer

log = logging.getLogger("graftwork")


class Session:
    relay: torch.optim.Optimizer
    """What the kernel steps, and takes the rate from that it logs."""

    def __init__(self, module: Any, run: Path, settings: Mapping[str, Any]) -> None:
        self.module, self.run, self.settings = module, run, settings
        self.name, package = type(module).__name__, package_of(module)
        self.figures = Figures(module, package)
        self.trainer = Trainer(module, self.figures, run, package, settings["train"])
        self.device = torch.device("cpu")
        self.cleanup = ExitStack()
        self.is_continued = self.has_started = False
        self.takes_shortest_loss = False
        """A run of the first release keeps its rule for the validation loss, so that its values stay comparable."""
        self._has_gradient: set[Tensor] = set()
        self._watched: set[Tensor] = set()
        self._batch: tuple[Any, int, dict[str, Any]] | None = None
        """From `training_step` until `on_train_batch_end`: the batch, its index and the step's outputs."""
        self.is_between_steps = True
        self._said: set[str] = set()

    def call(self, hook: str, *arguments: Any) -> Any:
        before, self.module._current_fx_name = self.module._current_fx_name, hook  # `self.log` takes its defaults by it
        try:
            return getattr(self.module, hook)(*arguments)
        finally:
            self.module._current_fx_name = before

    # Before step 1

    def set_up(self, train_loader: Any, val_loader: Any) -> None:
        module, seed = self.module, self.settings["train"]["seed"]
        self.call("prepare_data")
        self.call("setup", "fit")
        self.call("configure_model")
        check_weights(module)
        if train_loader is None and overrides(module, "train_dataloader"):
            train_loader = self.call("train_dataloader")
        if val_loader is None and overrides(module, "val_dataloader") and overrides(module, "validation_step"):
            val_loader = self.call("val_dataloader")
        check_loader("train_loader", train_loader)
        self.train_batches = Batches("train_loader", train_loader, seed)
        self.cleanup.callback(self.train_batches.close)
        self.val_batches: Batches | None = None
        if val_loader is not None:
            check_loader("val_loader", val_loader)
            if not overrides(module, "validation_step"):
                raise UserError(f"{self.name} has no validation_step. Write it, or give none.", place="val_loader")
            self.val_batches = Batches("val_loader", val_loader, seed)
        self.trainer._set_loaders(train_loader, val_loader)
        self.configure_optimizers()
        self.attributes = attributes.Attributes(module, train_loader.dataset)
        self.modes = attributes.modes(module)
        if not module.training:
            log.warning("%s is in eval mode, and trains so, as under Lightning. Call train() on it first.", self.name)

    def configure_optimizers(self) -> None:
        self.optimization = Optimization(self.module, self.call("configure_optimizers"))
        self.trainer.optimizers[:] = [self.optimization.optimizer]
        self.trainer.lr_scheduler_configs = self.optimization.schedulers

    def placed(self, device: torch.device) -> None:
        """The module is on its device now, and has its adapter."""
        self.device = device
        self.module.to(device)  # sets `self.device`
        trains_other_weights = self.settings["adapter"] or self.settings["train"]["unfreeze"]
        if trains_other_weights or device.type != "cpu":
            self.configure_optimizers()
        if self.settings["adapter"]:
            self._require_the_adapter_to_train()
        if not self.is_continued:
            self.start()

    def start(self) -> None:
        self.attributes.restore({}, self.device)
        self.call_first_hooks(check_validation=self.validates)
        checkpoint.save(self)  # what cannot be saved is told now

    @property
    def validates(self) -> bool:
        return self.val_batches is not None and self.settings["train"]["evaluate_every"] != 0

    def call_first_hooks(self, check_validation: bool) -> None:
        self.has_started = True
        attributes.set_modes(self.module, self.modes)
        self.weight_names = set(self.module.state_dict())
        with self.attributes.noting_given_texts():
            self.call("on_fit_start")
        if check_validation:
            validation.check(self)
        with self.attributes.noting_given_texts():
            self.call("on_train_start")
        self.modes = attributes.modes(self.module)

    def _require_the_adapter_to_train(self) -> None:
        optimized = set(itertools.chain(*self.optimization.names()))
        for name, weight in self.module.named_parameters():
            if weight.requires_grad and name not in optimized:
                raise UserError(
                    f"its optimizer lacks the adapter's {name}, which would not train. Give it self.parameters(), or "
                    "name other layers in adapter.targets and train.unfreeze.",
                    place=f"{self.name}.configure_optimizers",
                )

    # A step

    def begin_epoch(self, epoch: int) -> None:
        if not self.has_started:
            self.start()
        self.trainer.current_epoch = epoch
        attributes.set_modes(self.module, self.modes)
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            self.call("on_train_epoch_start")
        self.modes = attributes.modes(self.module)

    def training_step(self, number: int) -> Tensor:
        epoch, index = divmod(number - 1, len(self.train_batches))
        trainer, self.is_between_steps = self.trainer, False
        trainer.is_last_batch = index + 1 == len(self.train_batches)
        attributes.set_modes(self.module, self.modes)
        with torch.autocast(self.device.type, enabled=False):
            batch = self.transferred(self.train_batches.take(epoch, index))
            if batch is not None and self.call("on_train_batch_start", batch, index) == -1:
                raise UserError(NO_SHORT_EPOCH, place=f"{self.name}.on_train_batch_start")
        returned = None if batch is None else self.call_step("training_step", batch, index)
        outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss = outputs.get("loss")
        if returned is not None and (not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad):
            raise UserError(
                'it must return None, or the loss: one number with a gradient, alone or under "loss" in a dict.',
                place=f"{self.name}.training_step",
            )
        self._watch_gradients()
        self.relay.param_groups[0]["lr"] = float(self.optimization.optimizer.param_groups[0].get("lr") or 0)
        self.call("on_before_zero_grad", self.optimization.optimizer)
        if loss is None:
            self._batch = batch, index, {}
            self.say_once("A batch has no loss. As under Lightning it changes no weight; its loss is logged as 0.")
            return torch.zeros((), device=self.device)
        self._batch = batch, index, outputs | {"loss": loss.detach()}
        self.call("on_before_backward", loss)
        return loss

    def update(self) -> None:
        """Lightning runs forward and backward inside the optimizer's closure. Here, that hands their results over."""
        assert self._batch is not None
        (_, index, outputs), optimizer = self._batch, self.optimization.optimizer
        # The kernel gives zeros to a weight that the loss did not use. Decay and momentum would move it.
        gradients = {weight: weight.grad for weight in self._has_gradient} if outputs else {}
        self.module.zero_grad()
        calls = itertools.count()

        def closure() -> Tensor | None:
            if next(calls):
                raise UserError(
                    "it asks for the loss twice in one step, which is not supported. Choose another optimizer.",
                    place=type(optimizer).__name__,
                )
            for weight, gradient in gradients.items():
                weight.grad = gradient
            if outputs:
                self.call("on_after_backward")
            self.call("on_before_optimizer_step", optimizer)
            if overrides(self.module, "configure_gradient_clipping"):
                self.call("configure_gradient_clipping", optimizer, None, None)
            return outputs.get("loss")

        self.call("optimizer_step", self.trainer.current_epoch, index, optimizer, closure)
        if not next(calls):
            raise UserError("it must pass optimizer_closure to optimizer.step.", place=f"{self.name}.optimizer_step")

    def end_batch(self) -> None:
        if self._batch is None:
            return
        (batch, index, outputs), self._batch = self._batch, None
        self.trainer.global_step += 1
        self._step_schedulers("step", index + 1)
        if self.trainer.is_last_batch:
            self._step_schedulers("epoch", self.trainer.current_epoch + 1)
        self.call("on_train_batch_end", outputs, batch, index)
        self.figures.batch = None

    def end_step(self) -> None:
        """What Lightning does after the step's validation, if it has one."""
        trainer = self.trainer
        self.end_batch()
        index = (trainer.global_step - 1) % len(self.train_batches)
        self._step_schedulers("step", index + 1, self.figures.latest)
        if trainer.is_last_batch or trainer.global_step == trainer.estimated_stepping_batches:
            self.figures.reduce()
            self.call("on_train_epoch_end")
            self.figures.end_epoch()
        if trainer.is_last_batch:
            self._step_schedulers("epoch", trainer.current_epoch + 1, self.figures.latest)
        self.modes, self.is_between_steps = attributes.modes(self.module), True

    def end(self) -> None:
        self.trainer.current_epoch = math.ceil(self.trainer.global_step / len(self.train_batches))
        attributes.set_modes(self.module, self.modes)
        self.call("on_train_end")
        self.call("on_fit_end")
        self.modes = attributes.modes(self.module)

    def _step_schedulers(self, interval: str, count: int, figures: Mapping[str, Any] | None = None) -> None:
        for scheduler, figure in self.optimization.due(interval, count, figures):
            self.call("lr_scheduler_step", scheduler, figure)

    def _watch_gradients(self) -> None:
        self._has_gradient.clear()
        self._optimized = {weight for group in self.optimization.optimizer.param_groups for weight in group["params"]}
        for weight in self.module.parameters():
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                self.cleanup.callback(weight.register_post_accumulate_grad_hook(self._note_gradient).remove)

    def _note_gradient(self, weight: Tensor) -> None:
        if self.trainer.gradient_clip_val and weight not in self._optimized:
            weight.grad = None  # Lightning clips by the norm of the optimizer's gradients alone
        else:
            self._has_gradient.add(weight)

    def transferred(self, batch: Any) -> Any:
        batch = self.call("on_before_batch_transfer", batch, 0)
        batch = self.call("transfer_batch_to_device", batch, self.device, 0)
        self.figures.batch = batch = self.call("on_after_batch_transfer", batch, 0)
        return batch

    def call_step(self, hook: str, batch: Any, index: int) -> Any:
        parameters = inspect.signature(getattr(self.module, hook)).parameters.values()
        takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return self.call(hook, batch, index) if takes_index else self.call(hook, batch)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)
