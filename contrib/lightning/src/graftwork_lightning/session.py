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
from torch import Tensor, nn

from graftwork import UserError, suggest, track
from graftwork_lightning import attributes
from graftwork_lightning.batches import Batches
from graftwork_lightning.figures import Figures
from graftwork_lightning.optimization import Optimization
from graftwork_lightning.refusals import NO_SHORT_EPOCH, check_loader, check_weights, overrides, package_of
from graftwork_lightning.trainer import Trainer
from graftwork_lightning.values import NotPlain, copied, decode, encode

log = logging.getLogger("graftwork")

_SANITY_BATCHES = 2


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
        self._has_gradient: set[Tensor] = set()
        self._watched: set[Tensor] = set()
        self._batch: tuple[Any, int, dict[str, Any]] | None = None
        """From `training_step` until `on_train_batch_end`: the batch, its index and the step's outputs."""
        self._is_between_steps = True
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
        if self.settings["adapter"] or device.type != "cpu":
            self.configure_optimizers()
        if self.settings["adapter"]:
            self._require_the_adapter_to_train()
        if not self.is_continued:
            self.start()

    def start(self) -> None:
        self.attributes.restore({}, self.device)
        self._call_first_hooks(check_validation=self.validates)
        self.checkpoint_state()  # what cannot be saved is told now

    @property
    def validates(self) -> bool:
        return self.val_batches is not None and self.settings["train"]["evaluate_every"] != 0

    def _call_first_hooks(self, check_validation: bool) -> None:
        self.has_started = True
        attributes.set_modes(self.module, self.modes)
        self._weights = set(self.module.state_dict())
        self.call("on_fit_start")
        if check_validation:
            self._check_validation()
        self.call("on_train_start")
        self.modes = attributes.modes(self.module)

    def _check_validation(self) -> None:
        """Lightning's sanity check, which finds a mistake in validation before an epoch is spent."""
        modes, latest = attributes.modes(self.module), dict(self.figures.latest)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.settings["train"]["precision"])
        self.module.eval()
        self.trainer.sanity_checking = True
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            figures = self._validate(_SANITY_BATCHES)
        self.trainer.sanity_checking, self.figures.latest = False, latest
        self.trainer.logger.experiment._take()
        attributes.set_modes(self.module, modes)
        monitor = self.settings["task"]["monitor"]
        if monitor not in figures and (monitor != "loss" or self.settings["train"]["patience"]):
            raise UserError(f'validation logs no "{monitor}". {suggest(monitor, figures)}', place="task.monitor")
        if monitor not in figures:
            log.warning("Validation gives no loss, so the last checkpoint counts as the best. See task.monitor.")

    def _require_the_adapter_to_train(self) -> None:
        optimized = set(itertools.chain(*self.optimization.names()))
        for name, weight in self.module.named_parameters():
            if weight.requires_grad and name not in optimized:
                raise UserError(
                    f"its optimizer lacks the adapter's {name}, which would not train. Give it self.parameters(), or "
                    "name other layers in adapter.targets.",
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
        trainer, self._is_between_steps = self.trainer, False
        trainer.is_last_batch = index + 1 == len(self.train_batches)
        attributes.set_modes(self.module, self.modes)
        with torch.autocast(self.device.type, enabled=False):
            batch = self._transferred(self.train_batches.take(epoch, index))
            if batch is not None and self.call("on_train_batch_start", batch, index) == -1:
                raise UserError(NO_SHORT_EPOCH, place=f"{self.name}.on_train_batch_start")
        returned = None if batch is None else self._call_step("training_step", batch, index)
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
            self._say_once("A batch has no loss. As under Lightning it changes no weight; its loss is logged as 0.")
            return torch.zeros((), device=self.device)
        self._batch = batch, index, outputs | {"loss": loss.detach()}
        self.call("on_before_backward", loss)
        return loss  # type: ignore[no-any-return]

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
        self.modes, self._is_between_steps = attributes.modes(self.module), True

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
        for weight in self.module.parameters():
            if weight.requires_grad and weight not in self._watched:
                self._watched.add(weight)
                self.cleanup.callback(weight.register_post_accumulate_grad_hook(self._has_gradient.add).remove)

    def _transferred(self, batch: Any) -> Any:
        batch = self.call("on_before_batch_transfer", batch, 0)
        batch = self.call("transfer_batch_to_device", batch, self.device, 0)
        self.figures.batch = batch = self.call("on_after_batch_transfer", batch, 0)
        return batch

    def _call_step(self, hook: str, batch: Any, index: int) -> Any:
        parameters = inspect.signature(getattr(self.module, hook)).parameters.values()
        takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return self.call(hook, batch, index) if takes_index else self.call(hook, batch)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)

    # Validation

    def validate(self) -> dict[str, float]:
        assert self.val_batches is not None
        if not self.has_started:  # a run of no steps
            self.start()
            self.module.eval()
        if not self._is_between_steps:
            self.end_batch()
            return self._validate(len(self.val_batches))
        # A pause adds this validation, and the run must go on as if there had been none.
        changed, latest = self.attributes.changed(), dict(self.figures.latest)
        tensors = {buffer: buffer.clone() for buffer in self.module.buffers()}
        figures = self._validate(len(self.val_batches))
        for buffer, before in tensors.items():
            buffer.copy_(before)
        self.attributes.restore(changed, self.device)
        self.figures.latest = latest
        return figures

    def _validate(self, count: int) -> dict[str, float]:
        assert self.val_batches is not None
        trainer, figures, returned = self.trainer, self.figures, Figures(self.module, package_of(self.module))
        trainer.training, trainer.validating, figures.stage = False, not trainer.sanity_checking, "val"
        self.call("on_validation_start")
        self.call("on_validation_epoch_start")
        for index, loaded in enumerate(track(self.val_batches.first(count), "Validating", count)):
            returned.batch = batch = self._transferred(loaded)
            self.call("on_validation_batch_start", batch, index)
            outputs = self._call_step("validation_step", batch, index)
            self.call("on_validation_batch_end", outputs, batch, index)
            loss = outputs.get("loss", outputs.get("val_loss")) if isinstance(outputs, Mapping) else outputs
            if isinstance(loss, Tensor) and loss.ndim == 0:
                returned.add_to_mean("loss", loss)
        figures.batch = None
        figures.reduce()
        self.call("on_validation_epoch_end")
        figures.end_epoch()
        self.call("on_validation_end")
        trainer.training, trainer.validating, figures.stage = True, False, "train"

        logged = figures.take("val")
        if losses := [name for name in logged if "loss" in name.lower()]:
            name = min(losses, key=len)
            self._say_once(f'The validation loss is "{name}".')
            return logged | {"loss": logged[name]}
        returned.reduce()
        return logged | {name: float(value) for name, value in returned.latest.items()}

    # Checkpoints

    def checkpoint_state(self) -> dict[str, Any]:
        trainer, module = self.trainer, self.module
        if added := sorted(set(module.state_dict()) - self._weights):
            raise UserError(
                "a hook has added this weight, so the module that continues the run would lack it. "
                "Create it in __init__ or setup.",
                place=f"{self.name}.{added[0]}",
            )
        checkpoint = self._lightning_checkpoint()
        given = set(checkpoint)
        self.call("on_save_checkpoint", checkpoint)
        try:
            own = encode({key: value for key, value in checkpoint.items() if key not in given})
        except NotPlain as error:
            raise UserError(
                f"it stores a {error}, and a checkpoint holds no objects. Store tensors, numbers, text, lists and dicts.",
                place=f"{self.name}.on_save_checkpoint",
            ) from None
        return {
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "optimization": self.optimization.checkpoint_state(),
            "batches": self.train_batches.checkpoint_state(),
            "figures": copied(encode([self.figures.latest, self.figures.running])),
            "attributes": self.attributes.changed(),
            "modes": self.modes,
            "trainable": attributes.trainable(module),
            "own": copied(own),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """The weights are loaded already."""
        module = self.module
        self.trainer.global_step, self.trainer.current_epoch = state["step"], state["epoch"]
        # The first hooks run in each process, as under Lightning. What they did to the run, the checkpoint holds.
        has_hooks = overrides(module, "on_fit_start") or overrides(module, "on_train_start")
        weights = {name: copied(tensor) for name, tensor in _tensors(module).items()} if has_hooks else {}
        self._call_first_hooks(check_validation=False)
        for name, tensor in _tensors(module).items():
            if name in weights:
                tensor.detach().copy_(weights[name])
        self.figures.take("train")
        self.trainer.logger.experiment._take()

        self.optimization.restore_state(state["optimization"], self.device)
        self.train_batches.restore_state(state["batches"])
        self.figures.latest, self.figures.running = decode(state["figures"], self.device)
        self.attributes.restore(state["attributes"], self.device)
        self.modes = dict(state["modes"])
        attributes.set_modes(module, self.modes)
        attributes.set_trainable(module, state["trainable"])
        self.call("on_load_checkpoint", self._lightning_checkpoint() | decode(state["own"], self.device))

    def _lightning_checkpoint(self) -> dict[str, Any]:
        return {
            "epoch": self.trainer.current_epoch,
            "global_step": self.trainer.global_step,
            "state_dict": self.module.state_dict(),
            "hyper_parameters": dict(self.module.hparams),
        }


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
