"""Calls of `predict` that can be paused and dropped, so that one request cannot monopolise the model.

Each call in progress has its own thread, but only one runs at a time: tokenizers and phonemizers are not thread-safe,
and two calls at once would compete for the cores. When its turn is over, a call is paused by a forward pre-hook on the
next module that it enters, so tasks need no code for this.
"""

from __future__ import annotations

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from graftwork_serve import loaded_models

TURN_SECONDS = 0.25
MAX_CALLS = 4
"""How many calls may be in progress at once. A paused call keeps its tensors in memory."""


class _Dropped(BaseException):
    """Not an `Exception`, so that a task's own handlers let it pass."""


class Call:
    """One call of `work`, which starts on the first turn and must not raise. Its return value becomes `result`."""

    def __init__(self, work: Callable[[], Any], thread: ThreadPoolExecutor, device: torch.device) -> None:
        self._work, self._thread, self._device = work, thread, device
        self._resumed = threading.Semaphore(0)
        self._turn: Future[None] | None = None
        self._turn_ends = 0.0
        self.dropped = False
        self.finished = False
        self.result: Any = None

    async def take_turn(self) -> None:
        """Returns when the call has finished, or is paused."""
        is_first = self._turn is None
        self._turn = Future()
        self._turn.set_running_or_notify_cancel()
        self._turn_ends = time.monotonic() + TURN_SECONDS
        if is_first:
            self._thread.submit(self._run)
        else:
            self._resumed.release()
        await asyncio.wrap_future(self._turn)

    async def drop(self) -> None:
        """Ends a paused call."""
        self.dropped = True
        await self.take_turn()

    def abandon(self) -> None:
        """Ends a call, paused or running, without waiting for it."""
        self.dropped = True
        self._resumed.release()

    def pause_if_due(self) -> None:
        if not self.dropped and time.monotonic() >= self._turn_ends and not self._is_capturing():
            # Other calls draw random numbers meanwhile, so restore the generators in case this task seeded them.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                self._end_turn()
                self._resumed.acquire()
        if self.dropped:
            raise _Dropped

    def _is_capturing(self) -> bool:
        """Any other work on the GPU would spoil the CUDA graph that is being recorded."""
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _run(self) -> None:
        _this_thread.call = self
        try:
            self.result = self._work()
        except _Dropped:
            pass
        finally:
            _this_thread.call = None
            self.finished = True
            self._end_turn()

    def _end_turn(self) -> None:
        if self._turn is not None and not self._turn.done():
            self._turn.set_result(None)


class _ThisThread(threading.local):
    call: Call | None = None


_this_thread = _ThisThread()


def _before_module(module: torch.nn.Module, inputs: Any) -> None:
    if not torch.compiler.is_compiling() and _this_thread.call is not None:
        _this_thread.call.pause_if_due()


_before_module.may_be_skipped = True  # type: ignore[attr-defined]  # so that graftwork_hf keeps its faster decoder


class Calls:
    """The threads that run the model."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._threads = [ThreadPoolExecutor(1, "graftwork-predict") for _ in range(MAX_CALLS)]
        self._latest: dict[ThreadPoolExecutor, Call] = {}
        self.first_thread = self._threads[0]
        self._watched, self._hooks = weakref.WeakSet[torch.nn.Module](), ExitStack()

    def new(self, work: Callable[[], Any]) -> Call:
        """Use the first free thread, because each thread that ever runs the model keeps its own memory and workers."""
        self._watch_new_models()
        thread = next(each for each in self._threads if each not in self._latest or self._latest[each].finished)
        self._latest[thread] = Call(work, thread, self._device)
        return self._latest[thread]

    def close(self, finally_do: Callable[[], Any]) -> None:
        """Ends every call, then runs `finally_do` on the first thread."""
        for call in self._latest.values():
            call.abandon()
        for thread in self._threads[1:]:
            thread.shutdown()
        self.first_thread.submit(finally_do)
        self.first_thread.shutdown()
        self._hooks.close()

    def _watch_new_models(self) -> None:
        """Add the pause hook to models loaded since the last call, such as a vocoder. Other threads never pause."""
        for model in set(loaded_models) - set(self._watched):
            self._watched.add(model)
            for module in model.modules():
                self._hooks.enter_context(module.register_forward_pre_hook(_before_module))
