"""Forwards a run's events to trackers. Each has its own thread, so an error or a hang cannot stop training."""

from __future__ import annotations

import json
import logging
import math
import os
import queue
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graftwork import Event, RunFolder, UserError, atomic, first_line, suggest
from graftwork_report.media import media_files, media_folders
from graftwork_report.privacy import Folder
from graftwork_report.trackers import TRACKERS, Tracker

log = logging.getLogger("graftwork")

VARIABLE = "GRAFTWORK_LOGGERS"
TIMEOUT_SECONDS = 60.0
"""How long a run waits for a tracker, at its start and at its end."""
_MAX_QUEUED_EVENTS = 100_000
_FORMAT_VERSION = 1

_forwarders: dict[Path, list[Forwarder]] = {}


def observe(event: Event) -> None:
    if event.kind == "started":
        _forwarders[event.run] = [Forwarder(name, event) for name in _chosen(event.run)]
        return
    for forwarder in _forwarders.get(event.run, ()):
        forwarder.send(event)
    if event.kind == "finished":
        for forwarder in _forwarders.pop(event.run, ()):
            forwarder.wait()


def _chosen(run: Path) -> list[str]:
    # The run may be someone else's, so its files can turn on only TensorBoard, which contacts no service.
    given = os.environ.get(VARIABLE, "tensorboard" if _progress_file(run, "tensorboard").exists() else "")
    names = dict.fromkeys(given.replace(",", " ").lower().split())
    for name in names:
        if name not in TRACKERS:
            log.warning('%s: there is no logger "%s". %s', VARIABLE, name, suggest(name, TRACKERS))
    return [name for name in names if name in TRACKERS]


def _progress_file(run: Path, name: str) -> Path:
    """The file that holds the tracker's id for this run, and the last step that it has received."""
    return run / "loggers" / f"{name}.json"


class Forwarder:
    def __init__(self, name: str, started: Event) -> None:
        self._name, self._run = name, started.run
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._opened, self._dropped = threading.Event(), False
        self._thread = threading.Thread(target=self._work, args=[started.step], name=f"graftwork-{name}", daemon=True)
        self._thread.start()
        # Opening imports libraries and may draw from the global generators, so it must not overlap a training step.
        self._opened.wait(TIMEOUT_SECONDS)

    def send(self, event: Event) -> None:
        if self._events.qsize() >= _MAX_QUEUED_EVENTS:
            self._drop("it does not keep up")
        if not self._dropped:
            self._events.put(event)

    def wait(self) -> None:
        self._thread.join(0 if self._dropped else TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._drop(f"it did not finish in {TIMEOUT_SECONDS:g} seconds")

    def _drop(self, cause: str) -> None:
        if not self._dropped:
            self._dropped = True
            log.warning("The logger %s is dropped, and the run is unharmed: %s", self._name, cause)

    def _work(self, start_step: int) -> None:
        try:
            known = self._read_progress()
            sent = min(known.get("step", -1), start_step)  # later steps were lost, and are repeated
            tracker, status = self._open(known.get("id"), sent), "failed"
            try:
                self._write_progress(tracker, sent)
                behind = sent < start_step and bool(RunFolder(self._run).checkpoints())
                self._opened.set()
                if behind:
                    self._catch_up(tracker, range(sent + 1, start_step + 1))
                status = self._follow(tracker)
            finally:
                tracker.close(status)
        except (Exception, SystemExit) as error:
            self._drop(str(error) if isinstance(error, UserError) else first_line(error))
        finally:
            self._opened.set()

    def _open(self, known_id: str | None, sent: int) -> Tracker:
        try:
            return TRACKERS[self._name](self._run, RunFolder(self._run).manifest()["settings"], known_id, sent)
        except ImportError as error:
            raise UserError(
                f'{first_line(error)}. It needs an extra. Run `graftwork install "report[{self._name}]"`.'
            ) from error

    def _catch_up(self, tracker: Tracker, steps: range) -> None:
        """Send what was logged while this tracker was off or broken."""
        run = Folder(self._run)
        folders = media_folders(run)
        for row in RunFolder(self._run).metrics():
            step, split = row.pop("step"), row.pop("split")
            if step in steps:
                files = media_files(run, folders[step]) if split == "val" and step in folders else []
                _log(tracker, step, split, row, files)

    def _follow(self, tracker: Tracker) -> str:
        while not self._dropped:
            event = self._events.get()
            if event.kind == "finished":
                return event.status
            if event.kind == "saved":
                tracker.flush()
                self._write_progress(tracker, event.step)
            else:
                _log(tracker, event.step, "train" if event.kind == "stepped" else "val", event.values, event.files)
        return "failed"

    def _read_progress(self) -> dict[str, Any]:
        file = _progress_file(self._run, self._name)
        try:
            known: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
            if known["format_version"] == _FORMAT_VERSION:
                return known
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(f"{file} is damaged, or from a later release. Remove it to forward the run again.")

    def _write_progress(self, tracker: Tracker, step: int) -> None:
        with atomic(_progress_file(self._run, self._name)) as partial:
            known = {"format_version": _FORMAT_VERSION, "id": tracker.id, "step": step}
            partial.write_text(json.dumps(known) + "\n", encoding="utf-8")


def _log(tracker: Tracker, step: int, split: str, values: Mapping[str, float | None], files: Sequence[Path]) -> None:
    numbers = {f"{split}/{name}": math.nan if value is None else value for name, value in values.items()}
    tracker.scalars(numbers, step)
    for file in files:
        tracker.media(file, step)
