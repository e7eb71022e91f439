"""The task `tabular`."""

from graftwork import Component, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("tabular", "Classification and regression on a table", "graftwork_tabular.task:Tabular")]
