"""The optimizer `muon`."""

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_optimizers() -> list[Component]:
    return [Component("muon", "Muon for hidden matrices, AdamW for the rest", "graftwork_muon.optimizer:Muon")]
