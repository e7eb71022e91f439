"""Matcha-TTS as a graftwork task."""

from graftwork import Component, hookimpl


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("matcha", "Text to speech by flow matching", "graftwork_matcha.task:Matcha")]
