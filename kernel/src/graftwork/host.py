"""Whose process this is. Called from Python, graftwork is a guest, and leaves its host as it found it."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graftwork.progress import StandardError

log = logging.getLogger("graftwork")

is_ours = False
"""True in the command line's process and in workers. Only there may the heap be tuned, or the process be ended."""
is_worker = False
"""True where the parent speaks to the user about signals."""

_lock, _visits, _leaving = threading.Lock(), 0, ExitStack()


def owns_process() -> bool:
    """Whether graftwork started this process, so that a plugin may change it in ways that cannot be undone."""
    return is_ours


@contextmanager
def importing_fabric() -> Iterator[None]:
    """Fabric imports torchmetrics only to read its version, and that imports transformers, which takes seconds."""
    is_hidden = is_ours and "torchmetrics" not in sys.modules
    if is_hidden:
        sys.modules["torchmetrics"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torchmetrics"]


@contextmanager
def as_guest() -> Iterator[None]:
    """Show messages meanwhile, and undo what libraries add to the environment. Visits may nest and overlap."""
    global _visits
    with _lock:
        if not _visits:
            _leaving.callback(log.setLevel, log.level)
            _leaving.callback(setattr, log, "filters", log.filters[:])  # a bar that an exception left open
            log.setLevel(log.level or logging.INFO)
            if not log.hasHandlers():
                log.addHandler(handler := StandardError())
                _leaving.callback(log.removeHandler, handler)
            if not is_ours:
                _leaving.callback(_restore_environment, dict(os.environ))
        _visits += 1
    try:
        yield
    finally:
        with _lock:
            _visits -= 1
            if not _visits:
                _leaving.close()


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
