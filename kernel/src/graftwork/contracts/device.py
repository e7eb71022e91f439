"""What a device implements."""

from __future__ import annotations

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from graftwork.settings.schema import Settings, setting


class DeviceSettings(Settings):
    """What every device takes, so that `device=auto` means the same settings everywhere."""

    threads: int | None = setting(
        None, "CPU threads per process. null: the cores, divided among the processes.", ge=1, le=4096
    )
    ids: list[int] | None = setting(None, "Which accelerators to use, one per process: [2,3].")
    memory_fraction: float | None = setting(None, "Share of an accelerator's memory that may be used.", gt=0, le=1)
    deterministic: bool = setting(False, "Use only algorithms that repeat exactly; slower on accelerators.")


class Device(ABC):
    """Where the work is done. The kernel builds Fabric's strategy and precision from these answers."""

    Settings: ClassVar[type[DeviceSettings]] = DeviceSettings
    backend: ClassVar[str | None] = None
    """The collective backend of torch.distributed; `None` allows one process only."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this device cannot be used here, or `None` if it can."""

    @abstractmethod
    def torch_device(self, index: int) -> torch.device:
        """The device of this machine's process `index`. Its type is also the autocast type."""

    def precisions(self) -> Sequence[str]:
        """Which of fp32, bf16 and fp16 run here; `auto` takes the first."""
        return ("fp32",)

    def inference_precisions(self) -> Sequence[str]:
        """Those in which a trained model can be used. Any beyond `precisions`, such as int8, is up to `tune`."""
        return self.precisions()

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        """Set the process up for work in one of its precisions, and put it back afterwards."""
        threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        torch.set_num_threads(self.settings.threads or max(1, threads // processes))
        if self.settings.deterministic:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            if self.settings.deterministic:
                torch.use_deterministic_algorithms(deterministic)

    def tune(self, model: torch.nn.Module) -> None:
        """Swap layers for faster equals, in place, keeping every parameter and its name. Called inside `session`."""

    def seed(self, seed: int) -> None:
        """Seed every global generator that a task may draw from. Called before each micro-batch."""
        seed_host(seed)

    def generator_state(self) -> Any:
        """Of all that `seed` seeds, so that a recomputed block draws what it drew, and a host keeps its own stream."""
        own = getattr(torch.get_device_module(self.torch_device(0)), "get_rng_state", lambda: None)
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), own()

    def set_generator_state(self, state: Any) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])
        if state[3] is not None:
            torch.get_device_module(self.torch_device(0)).set_rng_state(state[3])

    def memory(self) -> int | None:
        """The bytes that this device has, where that is known."""
        return None

    def peak_memory(self) -> int | None:
        """The most bytes in use so far, where that is known."""
        return None


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def draw_from_host() -> tuple[float, float, float]:
    """One draw from each generator that `seed_host` seeds: equal draws show that none has moved."""
    return random.random(), np.random.random(), torch.rand(()).item()


@contextmanager
def keeping_generators(device: Device) -> Iterator[None]:
    state = device.generator_state()
    try:
        yield
    finally:
        device.set_generator_state(state)


def recomputed(
    device: Device, where: torch.device, function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Activation checkpointing. torch's own restores neither MPS's generator, nor Python's and NumPy's."""
    if not torch.is_grad_enabled():
        return function(*arguments, **keywords)
    state, calls = device.generator_state(), itertools.count()

    def call(_: torch.Tensor, *arguments: Any) -> Any:
        if next(calls) == 0:
            return function(*arguments, **keywords)
        with keeping_generators(device):
            device.set_generator_state(state)
            return function(*arguments, **keywords)

    marker = torch.empty(0, device=where)  # autocast is restored for the device that the arguments are on
    return checkpoint(call, marker, *arguments, use_reentrant=False, preserve_rng_state=False)
