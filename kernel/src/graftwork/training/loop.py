"""The loop: step, evaluate, log, save."""

from __future__ import annotations

import copy
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from graftwork.contracts.optimizer import Schedule
from graftwork.contracts.step import Context
from graftwork.contracts.values import Evaluation
from graftwork.distributed.stopping import Stopper
from graftwork.errors import UserError
from graftwork.events import Callback, Event, EventKind, Requests
from graftwork.model.assembly import BASE_WEIGHTS
from graftwork.registry import get_registry
from graftwork.run import checkpoints
from graftwork.run.folder import RunFolder, update_manifest
from graftwork.run.metrics import MetricsLog
from graftwork.seeds import derive_seed
from graftwork.settings.compose import Config
from graftwork.training import state as states
from graftwork.training.evaluation import remove_media, write_media
from graftwork.training.learner import Learner
from graftwork.training.objective import Totals, overrides
from graftwork.training.step import Outcome, take_step
from graftwork.training.validation import require_monitor, validate

log = logging.getLogger("graftwork")

MAX_SKIPPED_IN_A_ROW = 5


class Loop:
    """One invocation of a run, in one of its processes. Only the first process writes files and emits events."""

    def __init__(
        self,
        run: Path,
        config: Config,
        learner: Learner,
        start: checkpoints.Checkpoint | None,
        stopper: Stopper,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.run, self.learner, self.stopper, self.callbacks = run, learner, stopper, callbacks
        self.task, self.world, self.settings = learner.task, learner.world, learner.settings
        self.plan, self.total = learner.plan, learner.total_steps
        self.is_main = self.world.rank == 0
        self.schedule = config.make("schedule")

        self.validation = None if self.settings.evaluate_every == 0 else learner.dataset.tables.get("val")
        if self.validation is None and type(self.schedule).evaluated is not Schedule.evaluated:
            cause = "it follows the evaluations, and this run has none. Give --val, or choose another schedule."
            raise UserError(cause, place=f"schedule={config.names['schedule']}")
        self.monitor = self.task.monitor if self.validation is None else self.task.monitor_for(self.validation)
        if self.monitor.mode not in ("min", "max"):
            raise UserError(f'The mode of the task\'s monitor is "{self.monitor.mode}". Make it "min" or "max".')
        epochs_apart = math.ceil(self.total / self.plan.steps_per_epoch / 20)
        self.evaluate_every = self.settings.evaluate_every or min(1000, epochs_apart * self.plan.steps_per_epoch)

        self._is_new = start is None
        self.state = states.State() if start is None else states.restore(start, learner, self.schedule)
        self._requests = Requests(self.state.figures)
        if start and start.state["evaluated_at_pause"] and self.is_main:
            remove_media(run, start.step)
        self._upcoming: np.ndarray | None = None
        self._dropped_observers: list[Any] = []

    def train(self) -> int:
        """Train until the run is finished or paused. Returns the signal that paused it, or 0."""
        # A base model is evaluated and saved, so that it stays the best checkpoint if training does not improve on it.
        has_base = self.task.base is not None or BASE_WEIGHTS in self.task.assets
        saves_step_0 = self.total == 0 or (has_base and self.validation is not None)
        if self._is_new and self.validation is not None and not saves_step_0:
            require_monitor(self.learner, self.validation)
        if self.is_main:
            self.metrics = MetricsLog(self.run, self.state.metrics_bytes)
            if self.monitor != self.task.monitor:
                update_manifest(self.run, monitor=asdict(self.monitor))
        self.stopper.deferring = True
        try:
            self._emit("started")
            began = time.monotonic()
            if self._is_new and saves_step_0:
                self._log_evaluation(self._evaluate(self.state))
                self._save()
            signal = self._steps(began)
        except (Exception, KeyboardInterrupt) as error:
            with suppress(UserError):  # on a full disk, the first error is the one to show
                self._finish("paused" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        self._finish("finished" if self._is_done() else "paused")
        if self.is_main and not signal and overrides(self.task, "summarise"):
            self._summarise()
        return 0 if self._is_done() else signal

    def _summarise(self) -> None:
        run = RunFolder(self.run)
        if self.validation is not None and (best := run.best()):
            metrics = next(row for row in run.metrics() if row["split"] == "val" and row["step"] == best[0])
            for line in self.task.summarise(self.validation, metrics):
                log.info("%s", line)

    def _steps(self, began: float) -> int:
        state, settings = self.state, self.settings
        saved_at = began
        while not self._is_done():
            outcome = self._step()
            evaluation = None
            if state.step == self.total or state.step % self.evaluate_every == 0:
                evaluation = self._evaluate(state)
            is_best = state.best_step == state.step
            if evaluation:
                self.schedule.evaluated(is_best)
            self._log_step(outcome)
            self._log_evaluation(evaluation)

            # Each process has its own clock and signals, so they must agree on whether to save and stop.
            now = time.monotonic()
            wants_pause = self._requests.stop or now - began >= 60 * (settings.minutes or math.inf)
            wants_save = now - saved_at >= 60 * settings.checkpoint_minutes
            signal, should_pause, is_overdue = self.world.max([self.stopper.signal, wants_pause, wants_save])
            is_scheduled = settings.checkpoint_every and state.step % settings.checkpoint_every == 0
            if should_pause and not (signal or evaluation or self._is_done()):
                self._pause_with_an_evaluation()
            elif signal or should_pause or is_overdue or is_scheduled or is_best or self._is_done():
                self._save()
                saved_at = now
            if signal or should_pause:
                return int(signal)
        return 0

    def _pause_with_an_evaluation(self) -> None:
        """Evaluate once more, so that the latest weights are used if they are the best.

        A resumed run must behave as if it had never paused, so this evaluation works on a copy of the state.
        """
        state, trial = self.state, copy.deepcopy(self.state)
        evaluation = self._evaluate(trial)
        state.best_at_pause = trial.best_value if trial.best_step == state.step else None
        state.evaluated_at_pause = True
        self._save()
        self._log_evaluation(evaluation)  # after saving, so that resuming drops this line from metrics.jsonl

    def _is_done(self) -> bool:
        has_converged = all(phase.plugin.has_converged() for phase in self.learner.phases)
        return self.state.step >= self.total or self._is_out_of_patience() or has_converged

    def _is_out_of_patience(self) -> bool:
        return self.state.evaluations_since_best >= (self.settings.patience or math.inf)

    def _step(self) -> Outcome:
        state, learner = self.state, self.learner
        learner.epoch = state.step // self.plan.steps_per_epoch
        if learner.epoch != state.shared_epoch:
            self._begin_epoch(learner.epoch)
        began = time.perf_counter()
        batch = self.plan.batch(state.step) if self._upcoming is None else self._upcoming
        lr_factor = self.schedule.factor(state.step, self.total, self.plan.steps_per_epoch)
        # An epoch's first batch must wait for `before_epoch`.
        can_prefetch = (state.step + 1) % self.plan.steps_per_epoch and state.step + 1 < self.total
        self._upcoming = self.plan.batch(state.step + 1) if can_prefetch else None
        outcome = take_step(learner, state.step + 1, batch, lr_factor, self._upcoming)
        state.step += 1
        state.examples += len(batch)
        state.seconds += time.perf_counter() - began
        if outcome.not_finite:
            self._count_skipped(outcome.not_finite)
        else:
            state.skipped_in_a_row = 0
            unlogged = Totals(state.unlogged)
            unlogged.update(outcome.totals)
            state.unlogged = dict(unlogged.terms)
        return outcome

    def _begin_epoch(self, epoch: int) -> None:
        learner = self.learner
        learner.device.seed(derive_seed(self.settings.seed, "epoch", epoch))
        learner.dataset.shared = {}
        if overrides(self.task, "before_epoch"):
            with learner.inferring(averaged=False):
                shared = self.task.before_epoch(learner.model, learner.dataset, Context(self.world, epoch=epoch))
            learner.dataset.shared = self.world.broadcast(
                {name: value.detach().cpu() for name, value in shared.items()}
            )
        self.state.shared_epoch = epoch

    def _count_skipped(self, what: str) -> None:
        state, scaler = self.state, self.learner.scaler
        state.skipped += 1
        if what == "the gradient" and scaler and scaler.get_scale() >= 1:
            return  # fp16 finds its loss scale by overflowing
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"Step {state.step}: {what} is not finite, for {state.skipped_in_a_row} steps in a row. No such update "
                "was applied. Lower optimizer.lr, try train.precision=fp32, or look for extreme values."
            )
        log.warning("Step %d: %s is not finite, so the step is skipped.", state.step, what)

    def _evaluate(self, state: states.State) -> Evaluation | None:
        """Evaluate on the validation data, if there is any, and record in `state` whether this step is the best."""
        if self.validation is None:
            return None
        result = validate(self.learner, self.validation, self.monitor, epoch=max(0, state.shared_epoch))
        value = result.metrics[self.monitor.name]
        sign = 1 if self.monitor.mode == "max" else -1
        loss = result.metrics["loss"]  # breaks ties, which are common for an accuracy on few examples
        is_best = state.best_value is None or (sign * value, -loss) > (sign * state.best_value, -(state.best_loss or 0))
        if math.isfinite(value) and is_best:
            state.best_step, state.best_value, state.evaluations_since_best = state.step, value, 0
            state.best_loss = loss if math.isfinite(loss) else None
        else:
            state.evaluations_since_best += 1
        return result

    def _log_step(self, outcome: Outcome) -> None:
        state = self.state
        if state.step % self.settings.log_every and not self._is_done():
            self._emit("stepped", values={"loss": outcome.totals.means()["loss"], **self._totals()})
            return
        values = Totals(state.unlogged or outcome.totals.terms).means()
        values |= {"grad_norm": outcome.grad_norm, "lr": outcome.lr}
        if state.skipped:
            values["skipped"] = state.skipped
        if self.settings.log_grad_norms:
            for names, norms in outcome.norms:
                values |= {f"grad_norm/{name}": norm for name, norm in zip(names, norms.tolist(), strict=True)}
        state.unlogged = {}
        self._emit("stepped", values=values | self._totals(), logged=True)

    def _log_evaluation(self, evaluation: Evaluation | None) -> None:
        if evaluation and self.is_main:
            files = write_media(self.run, self.state.step, evaluation)
            self._emit("evaluated", values={**evaluation.metrics, **self._totals()}, logged=True, files=files)

    def _totals(self) -> dict[str, float]:
        return {"examples": self.state.examples, "seconds": round(self.state.seconds, 4)}

    def _save(self) -> None:
        if self.is_main:
            self.state.metrics_bytes = self.metrics.sync()
        if path := states.save(self.run, self.state, self.learner, self.schedule):
            checkpoints.prune(self.run, self.settings.keep)
            self._emit("saved", files=(path,))
        self.world.sum([0])  # a barrier: if another process exited now, its launcher would kill the one that writes

    def _finish(self, status: str) -> None:
        if not self.is_main:
            return
        if status == "finished" and self.state.step < self.total and self._is_out_of_patience():
            log.info(
                "Stopping early: no new best in %d evaluations (train.patience).", self.state.evaluations_since_best
            )
        try:
            update_manifest(self.run, status=status)
        finally:
            self._emit("finished", status=status)

    def _emit(self, kind: EventKind, **fields: Any) -> None:
        """Callbacks come first, so that their metrics are in the line that is written and that observers get."""
        if not self.is_main:
            return
        event = Event(
            kind, self.run, self.state.step, self.total, model=self.learner.model, _requests=self._requests, **fields
        )
        for callback in self.callbacks:
            callback(event)
        if event.logged:
            if taken := sorted(self._requests.metrics.keys() & {*event.values, "step", "split"}):
                raise UserError(f'event.log("{taken[0]}"): metrics.jsonl has that metric already. Choose another name.')
            event = replace(event, values={**event.values, **self._requests.metrics})
            self._requests.metrics.clear()
            self.metrics.append(event.step, "train" if kind == "stepped" else "val", event.values)
        get_registry().tell(event, self._dropped_observers)
