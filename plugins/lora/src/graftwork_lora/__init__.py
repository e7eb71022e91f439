"""The adapter `lora`."""

from graftwork import Component, hookimpl


@hookimpl
def graftwork_adapters() -> list[Component]:
    return [Component("lora", "LoRA: low-rank updates of frozen weights", "graftwork_lora.adapter:Lora")]
