"""What a device implements."""

from __future__ import annotations

import functools
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graftwork.packing import Packing
from graftwork.registry import get_registry
from graftwork.settings.schema import Settings, setting

_in_session: list[tuple[str, type[Device]]] = []
"""The devices whose sessions are open, each with the type of its torch device."""


class DeviceSettings(Settings):
    """The settings that every device has, so that `device=auto` means the same settings everywhere."""

    threads: int | None = setting(
        None, "CPU threads per process. By default, the cores are divided among the processes.", ge=1, le=4096
    )
    ids: list[int] | None = setting(None, "Which accelerators to use, one per process, such as [2,3].")
    memory_fraction: float | None = setting(
        None, "The fraction of an accelerator's memory that may be used.", gt=0, le=1
    )
    deterministic: bool = setting(False, "Use only deterministic algorithms. This is slower on accelerators.")


class Device(ABC):
    """A kind of hardware to train on. The kernel configures Fabric's strategy and precision from these methods."""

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
        """The precisions available for inference. `tune` must implement any beyond `precisions`, such as int8."""
        return self.precisions()

    def describe(self) -> str:
        """Describe the device for `graftwork doctor`."""
        return f"precisions {', '.join(self.precisions())}"

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        """Set the process up to work in the given precision, and restore its state afterwards."""
        threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        torch.set_num_threads(self.settings.threads or max(1, threads // processes))
        if self.settings.deterministic:
            torch.use_deterministic_algorithms(True)
        _in_session.append(entry := (self.torch_device(index).type, type(self)))
        try:
            yield
        finally:
            _in_session.remove(entry)
            torch.set_num_threads(threads)
            if self.settings.deterministic:
                torch.use_deterministic_algorithms(deterministic)

    def tune(self, model: torch.nn.Module) -> None:
        """Replace layers with faster equivalents, in place, keeping every parameter and its name.

        Called inside `session`.
        """

    @staticmethod
    def untune(model: torch.nn.Module) -> None:
        """Undo `tune`, for a model that goes back to its owner after training."""

    @classmethod
    def attention(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        causal: bool,
        dropout: float,
        scale: float | None,
        window: int | None = None,
    ) -> Tensor:
        """What `graftwork.attention` runs. By default, neighbours of equal length make one `dense_attention` call."""
        runs = [(length, len(list(same))) for length, same in itertools.groupby(packing.lengths) if length]
        sizes = [length * count for length, count in runs]
        parts = zip(runs, *(x.split_with_sizes(sizes) for x in (query, key, value)), strict=True)
        results = []
        for (length, count), *inputs in parts:
            q, k, v = (x.unflatten(0, (count, length)).transpose(1, 2) for x in inputs)
            if window is not None and length > window:
                attended = _within_window(q, k, v, causal, dropout, scale, window)
            else:
                attended = cls.dense_attention(q, k, v, causal, dropout, scale)
            results.append(attended.transpose(1, 2).flatten(0, 1))
        return torch.cat(results) if results else query

    @staticmethod
    def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
        """For B sequences of T rows: q [B, H, T, D], k and v [B, G, T, D] -> [B, H, T, D]"""
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)

    @staticmethod
    def make_room(like: Tensor) -> None:
        """Called before a tensor as large as `like` is allocated, at the point of a step where memory peaks."""

    def seed(self, seed: int) -> None:
        """Seed every global generator that a task may draw from. Called before each micro-batch."""
        seed_host(seed)

    def generator_state(self) -> Any:
        """The state of every generator that `seed` seeds.

        It is restored for activation checkpointing, and for the calling program.
        """
        own = getattr(torch.get_device_module(self.torch_device(0)), "get_rng_state", lambda: None)
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), own()

    def set_generator_state(self, state: Any) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])
        if state[3] is not None:
            torch.get_device_module(self.torch_device(0)).set_rng_state(state[3])

    def memory(self) -> int | None:
        """The device's total memory in bytes, if it is known."""
        return None

    def peak_memory(self) -> int | None:
        """The peak memory use so far in bytes, if it is known."""
        return None


def _within_window(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None, window: int
) -> Tensor:
    everything = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
    visible = everything.triu_(1 - window).tril_(0 if causal else window - 1)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale)


def device_of(tensor: Tensor) -> type[Device]:
    """The device class whose session is open, or else the one named after the tensor's device type."""
    kind = tensor.device.type
    return next((cls for own, cls in reversed(_in_session) if own == kind), None) or _named(get_registry(), kind)


@functools.lru_cache(maxsize=4)
def _named(registry: Any, name: str) -> Any:
    return next((offer.load() for offer in registry.of_kind("device") if offer.component.name == name), Device)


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
    """Activation checkpointing that also restores the generators of MPS, Python and NumPy, which torch's does not."""
    if not torch.is_grad_enabled():
        return function(*arguments, **keywords)
    state = device.generator_state()
    calls = itertools.count()

    def call(_: torch.Tensor, *arguments: Any) -> Any:
        if next(calls) == 0:
            return function(*arguments, **keywords)
        with keeping_generators(device):
            device.set_generator_state(state)
            return function(*arguments, **keywords)

    marker = torch.empty(0, device=where)  # autocast is restored for the device that the arguments are on
    return checkpoint(call, marker, *arguments, use_reentrant=False, preserve_rng_state=False)
