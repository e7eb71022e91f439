"""The kernel's own devices, optimizers, schedules, strategies and progress display: a plugin like any other."""

from __future__ import annotations

from graftwork import Component, Event, hookimpl

FROM_TORCH = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop")
"""The rest of `torch.optim`. LBFGS would call the loss itself, and SparseAdam needs sparse gradients."""


@hookimpl
def graftwork_devices() -> list[Component]:
    return [
        Component("auto", "The best available device", "graftwork.builtin.devices:Cpu"),
        Component("cuda", "NVIDIA GPUs", "graftwork.builtin.devices:Cuda", rank=30),
        Component("mps", "Apple's GPU", "graftwork.builtin.devices:Mps", rank=20),
        Component("cpu", "The CPU", "graftwork.builtin.devices:Cpu", rank=10),
    ]


@hookimpl
def graftwork_optimizers() -> list[Component]:
    return [
        Component("adamw", "Adam with decoupled weight decay", "graftwork.builtin.optimizers:AdamW"),
        Component("adam", "Adam; weight decay is added to the gradient", "graftwork.builtin.optimizers:Adam"),
        Component("radam", "Rectified Adam with decoupled weight decay", "graftwork.builtin.optimizers:RAdam"),
        Component("sgd", "Gradient descent with momentum", "graftwork.builtin.optimizers:Sgd"),
        *(
            Component(name.lower(), f"torch.optim.{name}", f"graftwork.builtin.optimizers:{name}")
            for name in FROM_TORCH
        ),
    ]


@hookimpl
def graftwork_schedules() -> list[Component]:
    return [
        Component("constant", "A constant learning rate", "graftwork.builtin.schedules:Constant"),
        Component("linear", "Linear decay", "graftwork.builtin.schedules:Linear"),
        Component("cosine", "Cosine decay", "graftwork.builtin.schedules:Cosine"),
        Component("exponential", "Exponential decay by the factor gamma", "graftwork.builtin.schedules:Exponential"),
        Component("onecycle", "A cosine rise, then a cosine decay", "graftwork.builtin.schedules:OneCycle"),
        Component("plateau", "Decay when validation stops improving", "graftwork.builtin.schedules:Plateau"),
    ]


@hookimpl
def graftwork_strategies() -> list[Component]:
    return [Component("ddp", "Every process holds the whole model", "graftwork.builtin.ddp:Ddp")]


@hookimpl
def graftwork_storages() -> list[Component]:
    return [Component("fp32", "Keep frozen weights in fp32", "graftwork:Storage")]


@hookimpl
def graftwork_formats() -> list[Component]:
    return [Component("jsonl", "One JSON object on each line", "graftwork:JsonLines", rank=-20)]


@hookimpl(tryfirst=True)  # the bar is closed before other observers print
def graftwork_event(event: Event) -> None:
    from graftwork.builtin import display

    display.show(event)
