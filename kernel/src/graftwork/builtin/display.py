"""A run's progress: loss, throughput and time left."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from graftwork.events import Event
from graftwork.progress import Bar, duration
from graftwork.run.folder import RunFolder, resume_command

log = logging.getLogger("graftwork")

_FRAME_SECONDS = 0.1
_QUIET_SECONDS = 5
"""Without a terminal, the least time between two lines about steps."""


class _Display:
    def __init__(self, event: Event) -> None:
        self.bar = Bar("Training", event.total_steps)
        self.first_step, self.began, self.last_shown = event.step, time.monotonic(), -float("inf")
        minutes = RunFolder(event.run).manifest()["settings"]["train"]["minutes"]
        self.deadline = self.began + 60 * minutes if minutes else float("inf")
        self.loss: float | None = None
        """Always that of the latest line of metrics.jsonl: the mean of `train.log_every` steps."""

    def stepped(self, event: Event) -> None:
        now, values = time.monotonic(), event.values
        if event.logged:
            self.loss = values["loss"]
        wait = _QUIET_SECONDS if event.logged else 6 * _QUIET_SECONDS
        if now - self.last_shown < (_FRAME_SECONDS if self.bar.live else wait) and event.step < event.total_steps:
            return
        self.last_shown = now
        left = (now - self.began) / (event.step - self.first_step) * (event.total_steps - event.step)
        throughput = values["examples"] / max(values["seconds"], 1e-4)
        left = max(0, min(left, self.deadline - now))
        loss = "" if self.loss is None else f"loss {self.loss:.4f}  "
        note = f"{loss}{throughput:,.1f} examples/s  {duration(left)} left"
        self.bar.update(event.step, note)
        if not self.bar.live:
            log.info("step %d/%d  %s", event.step, event.total_steps, note)

    def finished(self, event: Event) -> None:
        self.bar.close()
        run = RunFolder(event.run)
        if event.status == "paused":
            log.info("Paused and saved at step %d. Continue with: %s", event.step, resume_command(event.run))
        elif event.status == "finished":
            best, name = run.best(), run.manifest()["monitor"]["name"]
            note = f" Best {name}: {best[1]:.4f}, at step {best[0]}." if best else ""
            if best and best[0] == 0 < event.step:
                note += " Training did not improve on the base model, so the run will use that."
            log.info("Finished at step %d, in %s.%s", event.step, duration(time.monotonic() - self.began), note)


_displays: dict[Path, _Display] = {}


def show(event: Event) -> None:
    if event.kind == "started":
        _displays[event.run] = _Display(event)
    elif event.kind == "stepped":
        _displays[event.run].stepped(event)
    elif event.kind == "evaluated":
        metrics = (f"{name} {value:.4f}" for name, value in event.values.items() if name not in ("examples", "seconds"))
        log.info("step %d validation  %s", event.step, "  ".join(metrics))
    elif event.kind == "finished":
        _displays.pop(event.run).finished(event)
