"""What a device implements."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch

from graftwork.settings import Settings, setting


class DeviceSettings(Settings):
    """What every device takes, so that `device=auto` means the same settings everywhere."""

    threads: int | None = setting(None, "CPU threads per process. null: the cores, divided among the processes.", ge=1)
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

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        """Set the process up for work in one of `precisions`, and put it back afterwards."""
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
        """Swap layers for faster equals, in place, keeping every parameter and its name."""

    def seed(self, seed: int) -> None:
        """Seed every global generator that a task may draw from. Called before each micro-batch."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)

    def peak_memory(self) -> int | None:
        """The most bytes in use so far, where that is known."""
        return None
