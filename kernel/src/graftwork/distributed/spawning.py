"""Running functions in worker processes, which get this process's signals and end when it does."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from graftwork import host
from graftwork.distributed.stopping import Stopper
from graftwork.errors import Interrupted, UserError, WorkerError
from graftwork.progress import show_messages
from graftwork.registry import get_registry
from graftwork.run.files import scratch_folder
from graftwork.unpackaged import register

log = logging.getLogger("graftwork")

T = TypeVar("T")

_SIGNAL_FILE = "signal"
_POLL_SECONDS = 0.05
_is_starting_up = False


def spawn(*calls: Callable[[], T], on_line: Callable[[str], None] | None = None, graceful: bool = False) -> list[T]:
    """Run each call, which must be picklable, in a new process that has this one's plugins. Returns their results.

    SIGTERM and Ctrl-C are passed on, and raise `Interrupted` here once all have ended. The first failure ends the
    others, and is raised. If this process is killed they end at once; or, if `graceful`, they get a SIGTERM.
    `on_line` receives their standard error.
    """
    if _is_starting_up:
        raise UserError(
            'A worker imported a file that starts training. Put that call under `if __name__ == "__main__":`.'
        )
    children: list[subprocess.Popen[str]] = []
    readers = []
    stopper = Stopper(quiet=host.is_worker)
    stopper.deferring = True
    with scratch_folder() as folder, stopper.listening():
        try:
            for number, call in enumerate(calls):
                with (folder / f"{number}.call").open("wb") as file:
                    pickle.dump((sys.path, get_registry().unpackaged, log.level, os.getpid(), graceful), file)
                    pickle.dump(call, file)
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, folder / f"{number}.call"],
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.PIPE if on_line else None,
                    errors="replace",
                    # So that the terminal's Ctrl-C reaches this process alone. Windows ignores the first.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
                children.append(child)
                if on_line:
                    readers.append(threading.Thread(target=_read_lines, args=(child, on_line), daemon=True))
                    readers[-1].start()
            codes = _watch(children, folder, stopper)
        finally:
            for child in children:
                child.kill()
                child.wait()
            for reader in readers:
                reader.join(5)
        endings = {int(file.stem): pickle.loads(file.read_bytes()) for file in folder.glob("*.ending")}
    # A process that died without reporting is the cause. Otherwise it is the first that failed, as the rest follow.
    silent = [(number, code) for number, code in enumerate(codes) if code and number not in endings]
    errors = [error for _, error, _ in sorted(endings.values(), key=lambda ending: ending[0]) if error]
    if stopper.signal and (silent or not errors):
        raise Interrupted(stopper.signal)
    if silent:
        raise WorkerError(_describe_exit(*silent[0]))
    if errors:
        raise errors[0]
    return [endings[number][2] for number in range(len(calls))]


def _read_lines(child: subprocess.Popen[str], on_line: Callable[[str], None]) -> None:
    for line in child.stderr or ():
        on_line(line.rstrip("\n"))


def _watch(children: list[subprocess.Popen[str]], folder: Path, stopper: Stopper) -> list[int | None]:
    told = False
    while True:
        codes = [_exit_code(child, folder / f"{number}.ending") for number, child in enumerate(children)]
        if any(codes) or None not in codes:
            return codes
        if stopper.signal and not told:
            told = True
            (folder / _SIGNAL_FILE).write_bytes(bytes([stopper.signal]))
        time.sleep(_POLL_SECONDS)


def _exit_code(child: subprocess.Popen[str], ending: Path) -> int | None:
    """A child that has delivered its result has succeeded, even if a native library aborts while Python shuts down."""
    code = child.poll()
    if code and ending.exists():
        _, error, _ = pickle.loads(ending.read_bytes())
        return code if error else 0
    return code


def _describe_exit(number: int, code: int) -> str:
    if code == -9:
        return f"Process {number} was killed by SIGKILL. If memory ran out, lower train.micro_batch_size."
    if code < 0:
        return f"Process {number} was killed by {signal.Signals(-code).name}."
    return f"Process {number} exited with {code}."


def _follow_parent(pid: int, signal_file: Path, graceful: bool) -> None:
    """It polls, because on Windows a thread that waits on a pipe stalls the import of NumPy."""
    told = b""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            with suppress(OSError):
                if not told and (told := signal_file.read_bytes()):
                    signal.raise_signal(told[0])
            time.sleep(_POLL_SECONDS)
    if graceful:
        signal.raise_signal(signal.SIGTERM)
    else:
        os._exit(1)


def _run_as_child(path: Path) -> None:
    global _is_starting_up
    host.is_ours = host.is_worker = _is_starting_up = True
    result: Any = None
    error: BaseException | None = None
    try:
        with Stopper().listening(), path.open("rb") as file:
            sys.path[:], plugins, level, parent, graceful = pickle.load(file)
            threading.Thread(
                target=_follow_parent, args=[parent, path.with_name(_SIGNAL_FILE), graceful], daemon=True
            ).start()
            show_messages()
            log.setLevel(level or logging.INFO)
            gc.disable()  # collecting among the objects of torch's import takes a quarter of its time
            for plugin in plugins:
                register(plugin if os.path.isfile(plugin) else pkgutil.resolve_name(plugin))
            call = pickle.load(file)
            _is_starting_up = False
            gc.freeze()
            gc.enable()
            result = call()
    except (UserError, WorkerError, Interrupted) as raised:
        error = UserError(str(raised)) if isinstance(raised, UserError) else raised
    except Exception:
        error = WorkerError(f"Process {path.stem} failed:\n{traceback.format_exc()}")
    with suppress(OSError):  # the parent may be gone
        path.write_bytes(pickle.dumps((time.time(), error, result)))
        path.replace(path.with_suffix(".ending"))
    if error:
        os._exit(1)  # an orderly exit would wait for the peers


if __name__ == "__main__":
    from graftwork.distributed import spawning  # as the module that others import, not as __main__

    spawning._run_as_child(Path(sys.argv[1]))
