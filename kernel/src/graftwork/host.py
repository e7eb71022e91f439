"""Whether graftwork owns this process. When it is called from Python, it restores any global state that it changes."""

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
"""True in a worker, whose parent tells the user about signals."""

_lock = threading.Lock()
_active_calls = 0
_cleanup = ExitStack()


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
    """Show messages during this block, and then restore the environment variables. Calls may nest and overlap."""
    global _active_calls
    with _lock:
        if not _active_calls:
            _cleanup.callback(log.setLevel, log.level)
            _cleanup.callback(setattr, log, "filters", log.filters[:])  # a bar that an exception left open
            log.setLevel(log.level or logging.INFO)
            if not log.hasHandlers():
                log.addHandler(handler := StandardError())
                _cleanup.callback(log.removeHandler, handler)
            if not is_ours:
                _cleanup.callback(_restore_environment, dict(os.environ))
        _active_calls += 1
    try:
        yield
    finally:
        with _lock:
            _active_calls -= 1
            if not _active_calls:
                _cleanup.close()


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
