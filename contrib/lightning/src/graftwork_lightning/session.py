"""The state of one call of `fit`. The kernel decides when to step or validate, and Lightning's own loops do it."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.trainer import call
from torch import Tensor

from graftwork import UserError
from graftwork_lightning import attributes, callbacks, checkpoint, loaders, validation
from graftwork_lightning.metrics import Results
from graftwork_lightning.optimization import Optimization
from graftwork_lightning.precision import CheckedPrecision
from graftwork_lightning.refusals import NO_SHORT_EPOCH, check_weights, overrides, package_of
from graftwork_lightning.trainer import make_trainer, reporting_mistakes

log = logging.getLogger("graftwork")


class Session:
    def __init__(self, module: Any, run: Path, settings: Mapping[str, Any]) -> None:
        self.module, self.run, self.settings = module, run, settings
        self.name = type(module).__name__
        self.package = package_of(module)
        self.trainer = make_trainer(module, run, settings)
        self.epoch_loop = self.trainer.fit_loop.epoch_loop
        self.train_results: Results = self.epoch_loop._results
        self.val_results: Results = self.epoch_loop.val_loop._results
        self.precision: CheckedPrecision = self.trainer.precision_plugin
        self.device = torch.device("cpu")
        self.cleanup = ExitStack()
        self.step = 0
        """The kernel's step count. Under manual optimization, `trainer.global_step` counts every optimizer's steps."""
        self.is_resumed = self.has_started = False
        self.is_between_steps = True
        self.has_stopped_early = False
        self.takes_shortest_loss = False
        """Runs of the first release took the shortest-named loss as the validation loss, and keep that rule."""
        self.gradients: dict[str, Tensor] = {}
        """Gradients that the module carries over to its next step, kept here because the kernel clears `grad`."""
        self.monitor_source = "task.monitor"
        """Where the user has named the metric that picks the best checkpoint."""
        self.notes: list[str] = []
        """Messages that wait until the kernel is running, because only then are they shown on the console."""
        self._logged_messages: set[str] = set()

    # Before step 1

    def set_up(self, train_loader: Any, val_loader: Any, datamodule: Any, given_callbacks: Sequence[Any]) -> None:
        module, trainer = self.module, self.trainer
        trainer._data_connector.attach_data(module, train_loader, val_loader, datamodule=datamodule)
        trainer.callbacks = trainer._callback_connector._reorder_callbacks(given_callbacks)
        trainer._callback_connector._attach_model_callbacks()
        self.savers = [each for each in trainer.callbacks if isinstance(each, self.package.callbacks.ModelCheckpoint)]
        trainer.callbacks = callbacks.those_that_run(trainer.callbacks, self.package)
        if self.savers:
            self.notes.append('ModelCheckpoint saves into the run. For a .ckpt file, call run.export("ckpt", PATH).')
        self.callbacks = callbacks.by_name(trainer.callbacks)
        trainer._callback_connector._attach_model_logging_functions()
        if self.settings["train"]["evaluate_every"]:  # makes EarlyStopping check after each validation
            trainer.val_check_interval = self.settings["train"]["evaluate_every"]

        trainer._data_connector.prepare_data()
        call._call_setup_hook(trainer)
        call._call_lightning_module_hook(trainer, "configure_model")
        check_weights(module)
        self.train_batches, self.val_batches = loaders.attach(trainer, self.settings["train"]["seed"])
        self.cleanup.callback(self.train_batches.close)
        self.steps_per_epoch = math.ceil(len(self.train_batches) / trainer.accumulate_grad_batches)
        self.total_steps = trainer.max_steps if trainer.max_epochs == -1 else trainer.max_epochs * self.steps_per_epoch

        self.optimization = Optimization(trainer)
        undeclared = callbacks.without_state_dict(self.callbacks)
        self.attributes = attributes.Attributes(module, trainer.train_dataloader.dataset, datamodule, undeclared)
        self.modes = attributes.modes(module)
        if not module.training:
            log.warning("%s is in eval mode, and trains so, as under Lightning. Call train() on it first.", self.name)

    def placed(self, device: torch.device) -> None:
        """Called once the kernel has moved the module to `device` and added its adapter."""
        self.device = self.precision.device = self.trainer.strategy._root_device = device
        self.module.to(device)  # sets `module.device`
        trains_other_weights = self.settings["adapter"] or self.settings["train"]["unfreeze"]
        if trains_other_weights or device.type != "cpu":
            self.optimization = Optimization(self.trainer)
        if self.settings["adapter"]:
            self._require_the_adapter_to_train()
        if not self.is_resumed:
            self.start()

    def start(self) -> None:
        self.attributes.restore({}, self.device)
        self.call_first_hooks(check_validation=self.validates)
        checkpoint.save(self)  # reports what cannot be saved before anything has trained

    @property
    def validates(self) -> bool:
        return self.val_batches is not None and self.settings["train"]["evaluate_every"] != 0

    def call_first_hooks(self, check_validation: bool) -> None:
        self.has_started = True
        self.weight_names = set(self.module.state_dict())
        self.module.zero_grad()
        with self.running(), self.attributes.recording_initial_texts():
            self._call("on_fit_start")
        if check_validation:
            validation.check(self)
        with self.running(), self.attributes.recording_initial_texts():
            self._call("on_train_start")

    def _require_the_adapter_to_train(self) -> None:
        optimized = self.optimization.weights()
        for name, weight in self.module.named_parameters():
            if weight.requires_grad and weight not in optimized:
                raise UserError(
                    f"its optimizer lacks the adapter's {name}, which would not train. Give it self.parameters(), or "
                    "name other layers in adapter.targets and train.unfreeze.",
                    place=f"{self.name}.configure_optimizers",
                )

    def move_to(self, step: int, global_step: int) -> None:
        """Set the Trainer's counters to what they are after `step` steps."""
        self.step = self.epoch_loop._batches_that_stepped = step
        epoch, steps_in_epoch = divmod(step, self.steps_per_epoch)
        self.trainer.fit_loop.epoch_progress.increment_by(epoch)
        self.epoch_loop.batch_progress.total.increment_by(epoch * len(self.train_batches))
        self.epoch_loop.batch_progress.increment_by(steps_in_epoch * self.trainer.accumulate_grad_batches)
        self.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
        self.epoch_loop.manual_optimization.optim_step_progress.total.completed = global_step

    # Training

    def begin_epoch(self) -> None:
        if not self.has_started:
            self.start()
        with self.running():
            self.trainer.fit_loop.on_advance_start()
            self.epoch_loop.reset()

    def take_step(self) -> Tensor:
        """Train on the batches of one optimizer step, and return their loss."""
        self.is_between_steps = False
        self.precision.begin_step()
        with self.running():
            self._train_on_a_batch()
            while self.epoch_loop._should_accumulate():
                self._train_on_a_batch()
        self.step += 1

        if not self.precision.losses:
            self.log_once("A step had no backward pass, so its loss is logged as 0.")
            return torch.zeros((), device=self.device)
        losses = torch.stack(self.precision.losses)
        if self.module.automatic_optimization:
            return losses.mean() * self.trainer.accumulate_grad_batches  # Lightning has divided each by this
        return losses.sum()

    def _train_on_a_batch(self) -> None:
        try:
            self.epoch_loop.advance(loaders.NextBatch(self.train_batches, self.trainer))
        except StopIteration:
            raise UserError(NO_SHORT_EPOCH, place=f"{self.name}.on_train_batch_start") from None

    def end_step(self) -> None:
        """Do what Lightning does at the end of a step, after the validation if there was one."""
        with self.running():
            self.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
            self.epoch_loop._batches_that_stepped += 1
            if self.trainer.is_last_batch or self.step == self.total_steps or self._reason_to_stop():
                self.trainer.fit_loop.on_advance_end()
        self.is_between_steps = True
        if reason := self._reason_to_stop():
            self.has_stopped_early = True
            log.info("EarlyStopping ends the run. %s", reason.removesuffix(" Signaling Trainer to stop."))

    def _reason_to_stop(self) -> str | None:
        if not self.trainer.should_stop:
            return None
        stoppers = self.trainer.early_stopping_callbacks
        return next(filter(None, (stopper.stopping_reason_message for stopper in stoppers)), None)

    def end(self) -> None:
        with self.running():
            self._call("on_train_end")
            self._call("on_fit_end")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the module's code with the train/eval modes and gradients it left, which the kernel may have changed."""
        attributes.set_modes(self.module, self.modes)
        for name, gradient in self.gradients.items():
            self.module.get_parameter(name).grad = gradient
        with reporting_mistakes(self.module), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            yield
        self.modes = attributes.modes(self.module)
        if not self.module.automatic_optimization or overrides(self.module, "optimizer_zero_grad"):
            weights = self.module.named_parameters()
            self.gradients = {name: weight.grad for name, weight in weights if weight.grad is not None}

    def _call(self, hook: str) -> None:
        call._call_callback_hooks(self.trainer, hook)
        call._call_lightning_module_hook(self.trainer, hook)

    def log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log.info("%s", message)
