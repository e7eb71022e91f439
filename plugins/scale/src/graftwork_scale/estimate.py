"""Whether a job fits in memory, from the model's shapes alone, and which settings would make it fit."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from graftwork import Optimizer, Outline, UserError, components, first_line, readable_size

log = logging.getLogger("graftwork")

_FOR_WEIGHTS = 0.8
"""A setting is offered if it leaves the rest of the memory to activations."""


def require_fit(job: Outline) -> int | None:
    """The bytes that weights, gradients and optimizer state need on one device."""
    device = job.device
    on_one_device = job.settings.processes if device.torch_device(0).type == "cpu" else 1
    has = int((device.memory() or 0) * (device.settings.memory_fraction or 1))
    try:
        needs = on_one_device * _needed(job)
    except UserError:
        raise
    except Exception as error:
        log.info("The memory is not estimated: the model cannot be built without weights (%s).", first_line(error))
        return None
    if has and needs > has:
        raise UserError(
            f"The job cannot fit: on {device.torch_device(0)}, weights, gradients and optimizer state need "
            f"{readable_size(needs)} of {readable_size(has)}. {_what_would_fit(job, has / on_one_device)}"
        )
    return needs


def _what_would_fit(job: Outline, room: float) -> str:
    """The mildest change to the frozen weights, and the fewest shards; both together only where neither is enough."""

    def first_that_fits(candidates: list[list[str]]) -> str | None:
        for changes in candidates:
            if (needs := _needed(job.changed(changes))) <= _FOR_WEIGHTS * room:
                return f"{readable_size(needs)} with {' '.join(changes)}"
        return None

    forms, shards = _ways_to_freeze(job), _ways_to_shard(job)
    offers = [offer for offer in map(first_that_fits, (forms, shards)) if offer]
    if not offers and forms and (both := first_that_fits([forms[-1] + each for each in shards])):
        offers = [both]
    if not offers:
        return "No setting makes it fit. Choose a smaller model, or a larger device."
    return f"Each process would need {', or '.join(offers)}, and room for activations."


def _ways_to_freeze(job: Outline) -> list[list[str]]:
    forms = [f"train.frozen={form}" for form in ("fp32", "bf16", "nf4")]
    if job.adapter:
        return [[form] for form in forms]
    return [["adapter=lora", form] for form in forms] if job.has_base and "lora" in components("adapter") else []


def _ways_to_shard(job: Outline) -> list[list[str]]:
    settings, ways = job.settings, []
    if settings.precision == "fp16" or job.device.backend is None:
        return []
    if settings.processes * settings.nodes > 1:
        ways.append(["train.strategy=fsdp"])
    if job.device.torch_device(0).type != "cpu":  # more processes bring more memory only with a device each
        more = [count for count in (2, 4, 8, 16, 32, 64) if count > settings.processes]
        ways += [["train.strategy=fsdp", f"train.processes={count}"] for count in more]
    return ways


def _needed(job: Outline) -> int:
    """The bytes of one process, without activations."""
    with _without_weights():
        model, blocks = job.build()
        state = _state_per_weight(job.optimizer)
    trainable = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    averaged = trainable * (2 if job.settings.keep_base else bool(job.settings.average))
    of_weights, of_gradients, of_state = job.strategy.shares(job.settings)
    weights = job.storage.size(model, blocks) + averaged
    return round(of_weights * weights + trainable * (of_gradients + of_state * state))


@contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters lose their values as they are made; other tensors are real. Nothing is logged meanwhile."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    was_disabled, log.disabled = log.disabled, True
    try:
        with (
            nn.modules.module.register_module_parameter_registration_hook(emptied),  # type: ignore[arg-type]
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        log.disabled = was_disabled


def _state_per_weight(chosen: Optimizer) -> float:
    """As the optimizer shows in one step on a small matrix."""
    layer = nn.Sequential(nn.Linear(64, 64, bias=False))
    layer[0]._parameters["weight"] = weight = nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.eye(64)
    try:
        optimizer = chosen.build([{"params": [weight], "lr": 1e-3, "weight_decay": 0.0}], layer)
    except UserError:  # its settings name layers of the real model
        return 1
    optimizer.step()
    return sum(value.nbytes for value in optimizer.state[weight].values() if isinstance(value, Tensor)) / weight.nbytes
