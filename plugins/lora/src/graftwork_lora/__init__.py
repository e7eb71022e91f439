"""The adapter `lora`."""

from graftwork import Component, hookimpl


@hookimpl
def graftwork_adapters() -> list[Component]:
    return [Component("lora", "Low-rank updates on frozen weights", "graftwork_lora.adapter:Lora")]
