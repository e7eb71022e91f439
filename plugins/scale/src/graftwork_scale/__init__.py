"""FSDP, DeepSpeed, frozen weights in bf16 or NF4, and the memory estimate of `graftwork check`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl

if TYPE_CHECKING:
    from graftwork import Outline

__all__: list[str] = []


@hookimpl
def graftwork_strategies() -> list[Component]:
    return [
        Component("fsdp", "Weights, gradients and optimizer state are sharded", "graftwork_scale.fsdp:Fsdp"),
        Component("deepspeed", "DeepSpeed's ZeRO, stage 1 or 2", "graftwork_scale.deepspeed:Zero"),
    ]


@hookimpl
def graftwork_storages() -> list[Component]:
    return [
        Component("bf16", "Frozen matrices in 16 bits", "graftwork_scale.storage:Bf16"),
        Component("nf4", "Frozen matrices in 4 bits (QLoRA)", "graftwork_scale.storage:Nf4"),
    ]


@hookimpl(trylast=True)
def graftwork_estimate_memory(job: Outline) -> int | None:
    from graftwork_scale.estimate import require_fit

    return require_fit(job)
