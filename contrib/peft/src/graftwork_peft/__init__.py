"""The adapters `dora` and `ia3`."""

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_adapters() -> list[Component]:
    return [
        Component(
            "dora", "DoRA: low-rank updates of direction, and a learned magnitude", "graftwork_peft.adapters:Dora"
        ),
        Component("ia3", "(IA)³: a learned scale for each channel of a layer", "graftwork_peft.adapters:Ia3"),
    ]
