"""Faster layers, dropout and attention on a CPU, int8 inference, and heap tuning."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl(wrapper=True)
def graftwork_devices() -> Generator[None, Any, list[list[Component]]]:
    """Takes the place of the kernel's `cpu`, so that runs name the same device with or without this package."""
    offered = yield
    return [[_tuned(device) if device.name == "cpu" else device for device in devices] for devices in offered]


def _tuned(plain: Component) -> Component:
    return replace(plain, summary="The CPU, with faster kernels", target="graftwork_cpu.device:TunedCpu")
