"""`graftwork report`, the report that a run writes when it ends, and forwarding to experiment trackers."""

from __future__ import annotations

from graftwork import Component, Event, hookimpl

__all__: list[str] = []


@hookimpl
def graftwork_commands() -> list[Component]:
    return [Component("report", "Write an HTML report on one or several runs.", "graftwork_report.command:report")]


@hookimpl
def graftwork_event(event: Event) -> None:
    if event.kind == "stepped" and not event.logged:
        return
    from graftwork_report import forwarding

    try:
        if event.kind == "finished" and (event.step or event.status != "failed"):  # else there is nothing to show
            from graftwork_report.page import write_own_report

            write_own_report(event.run)
    finally:
        forwarding.observe(event)
