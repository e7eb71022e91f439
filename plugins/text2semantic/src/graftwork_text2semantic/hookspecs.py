"""The hook by which other plugins teach `speech-lm` a released model's prompt."""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_prompts() -> list[Component]:
    """Offer instances of `graftwork_text2semantic.prompts.Prompt`, which users choose with `task.prompt=NAME`.

    A `--base` whose tokenizer has all of a prompt's control tokens gets that prompt. If several fit, it gets the
    one of the highest `Component.rank`. Called once per process, also for `--help`: import nothing heavy.
    """
    return []
