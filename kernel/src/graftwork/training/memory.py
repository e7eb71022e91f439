"""Whether a job fits, `train.micro_batch_size=auto`, and what to say when memory runs out."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.contracts.device import Device
from graftwork.contracts.step import Step
from graftwork.errors import UserError, counted, first_line
from graftwork.model import frozen
from graftwork.model.assembly import assemble
from graftwork.model.job import Job
from graftwork.progress import size
from graftwork.registry import get_registry
from graftwork.settings.compose import Config, restore
from graftwork.settings.layers import to_layer
from graftwork.training.objective import MicroBatch
from graftwork.training.request import strategy_of

if TYPE_CHECKING:
    from graftwork.settings.schema import TrainSettings
    from graftwork.training.learner import Learner

log = logging.getLogger("graftwork")

ROWS_ON_CPU = 2048
"""Enough for full speed in a matrix product, and few enough for a layer's activations to stay in cache."""
_FOR_WEIGHTS = 0.8
"""A setting is offered if it leaves the rest of the memory to activations."""
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "size calculation overflowed")


def require_fit(job: Job, device: Device) -> dict[str, int | None]:
    """From the model's shapes alone: what weights, gradients and optimizer state need, and what the device has."""
    on_one_device = job.config.train.processes if device.torch_device(0).type == "cpu" else 1
    has = (total := device.memory()) and int(total * (device.settings.memory_fraction or 1))
    try:
        needs = on_one_device * _needed(job, job.config, device)
    except UserError:
        raise
    except Exception as error:
        log.info("The memory is not estimated: the model cannot be built without weights (%s).", first_line(error))
        return {"needed_memory_bytes": None, "device_memory_bytes": has}
    if has and needs > has:
        place = f"on {device.torch_device(0)}, weights, gradients and optimizer state need {size(needs)} of {size(has)}"
        raise UserError(f"The job cannot fit: {place}. {_what_would_fit(job, device, has / on_one_device)}")
    return {"needed_memory_bytes": needs, "device_memory_bytes": has}


def _what_would_fit(job: Job, device: Device, room: float) -> str:
    """The mildest change to the frozen weights, and the fewest shards; both together only where neither is enough."""

    def first_that_fits(candidates: list[list[str]]) -> str | None:
        for changes in candidates:
            needs = _needed(job, restore(job.config.to_json(), to_layer(changes)), device)
            if needs <= _FOR_WEIGHTS * room:
                return f"{size(needs)} with {' '.join(changes)}"
        return None

    forms, shards = _ways_to_freeze(job), _ways_to_shard(job.config, device)
    offers = [offer for offer in map(first_that_fits, (forms, shards)) if offer]
    if not offers and forms and (both := first_that_fits([forms[-1] + each for each in shards])):
        offers = [both]
    if not offers:
        return "No setting makes it fit. Choose a smaller model, or a larger device."
    return f"Each process would need {', or '.join(offers)}, and room for activations."


def _ways_to_freeze(job: Job) -> list[list[str]]:
    if "adapter" in job.config.names:
        return [[f"train.frozen={form}"] for form in frozen.BYTES]
    if job.base and any(offer.component.name == "lora" for offer in get_registry().offers):
        return [["adapter=lora", f"train.frozen={form}"] for form in frozen.BYTES]
    return []


def _ways_to_shard(config: Config, device: Device) -> list[list[str]]:
    settings, ways = config.train, []
    if settings.precision == "fp16" or device.backend is None:
        return []
    if settings.processes * settings.nodes > 1:
        ways.append(["train.strategy=fsdp"])
    if device.torch_device(0).type != "cpu":  # more processes bring more memory only with a device each
        more = [count for count in (2, 4, 8, 16, 32, 64) if count > settings.processes]
        ways += [["train.strategy=fsdp", f"train.processes={count}"] for count in more]
    return ways


def _needed(job: Job, config: Config, device: Device) -> int:
    """The bytes of one process, without activations."""
    settings, task = config.train, Job(config, job.base, job.assets).task(weights="never")
    with _without_weights(), explaining_a_large_model():
        model = assemble(task, config.make("adapter"), device, settings).model
        optimizer = _state_per_weight(config)
    weights = frozen.total_bytes(model, frozen.forms(model, task.blocks(model), settings.frozen))
    trainable = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    shares = strategy_of(settings).shares(settings)
    averaged = trainable * _copies_for_averaging(settings)
    return round(shares[0] * (weights + averaged) + trainable * (shares[1] + shares[2] * optimizer))


@contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters lose their values as they are made; other tensors are real. Nothing is said meanwhile."""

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


def _state_per_weight(config: Config) -> float:
    """As the optimizer shows in one step on a small matrix."""
    layer, chosen = nn.Sequential(nn.Linear(64, 64, bias=False)), config.make("optimizer")
    layer[0]._parameters["weight"] = weight = nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.eye(64)
    try:
        optimizer = chosen.build([{"params": [weight], "lr": 1e-3, "weight_decay": 0.0}], layer)
    except UserError:  # its settings name layers of the real model
        return 1
    optimizer.step()
    return sum(value.nbytes for value in optimizer.state[weight].values() if isinstance(value, Tensor)) / weight.nbytes


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def choose_micro_batch_size(learner: Learner) -> int:
    """At most a process's share of the batch. Memory is tried on CUDA alone: elsewhere, running out is fatal."""
    kind, share = learner.world.device.type, learner.at_once
    if kind == "cuda":
        return largest_that_fits(learner, np.argsort(-learner.lengths, kind="stable")[:share].tolist())
    # Dividing a coupled batch costs a second forward pass.
    if kind != "cpu" or learner.task.coupled or has_batch_norm(learner.model):
        return share
    parts = max(1, round(share * float(learner.lengths.mean()) / ROWS_ON_CPU))
    return -(-share // parts)


def largest_that_fits(learner: Learner, longest: list[int]) -> int:
    """Halve until the longest examples pass, with room left for all that a step holds besides."""
    world, settings, count = learner.world.alone(), learner.settings, len(longest)
    _, gradients, state = learner.strategy.shares(settings)
    copies = gradients + state * (2 + _copies_for_averaging(settings))
    reserved = round(copies * sum(parameter.nbytes for parameter in learner.parameters.values()))
    buffers = [buffer.clone() for buffer in learner.buffers]
    while count > 1:
        micro = MicroBatch(learner.task, learner.dataset, 0, 1, longest if learner.task.coupled else longest[:count])
        held: list[Any] = []
        try:
            held.append(torch.empty(reserved, dtype=torch.uint8, device=world.device))
            with learner.strategy.running(alone=True):
                with learner.fabric.autocast():
                    place = learner.objective.phase_names[0], 0, learner.total_steps
                    step = Step(1, 0, micro.indices, count, world, learner.references, *place)
                    held.append(learner.objective(micro.on(world.device), step, micro.counts, True))
                held[-1].backward()
            break
        except torch.OutOfMemoryError:
            count //= 2
        finally:
            held.clear()
            learner.model.zero_grad()
    for buffer, before in zip(learner.buffers, buffers, strict=True):
        buffer.copy_(before)
    return count


@contextmanager
def explaining_a_large_model() -> Iterator[None]:
    with _explaining(
        "while making the model. Check the settings that size it. With an adapter, train.frozen=bf16 or nf4 keeps "
        "it in fewer bits, and train.strategy=fsdp divides it; `graftwork check` says what would fit."
    ):
        yield


@contextmanager
def explaining_a_large_batch(learner: Learner) -> Iterator[None]:
    with _explaining(
        f"on {learner.world.device}, with {counted(learner.at_once, 'example')} at a time. "
        f"Lower train.micro_batch_size (to {max(1, learner.at_once // 2)}, or auto), or set train.recompute=true. "
        "Neither changes the gradient, and `graftwork resume` takes both."
    ):
        yield


@contextmanager
def _explaining(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, TypeError) as error:
        # On a CPU, torch says it in words only.
        is_too_large = any(sign in str(error) for sign in (*_SIGNS, "Overflow when unpacking"))
        if not is_too_large and not isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise
        raise UserError(f"Out of memory {advice}") from error


def _copies_for_averaging(settings: TrainSettings) -> int:
    return 2 if settings.keep_base else 1 if settings.average else 0
